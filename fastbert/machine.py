from fastbert.doctor import default_device, device_name, versions

__all__ = ["default_device", "device_name", "versions"]
