from fastbert.doctor import relative_error

__all__ = ["relative_error"]
