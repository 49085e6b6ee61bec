from setuptools import find_packages, setup

# `kernels/` must never become a package: it would shadow Hugging Face's `kernels`.
setup(
    packages=[*find_packages(include=["fastbert", "fastbert.*"]), "fastbert.recipes", *find_packages("kernels")],
    package_dir={"fastbert": "fastbert", "fastbert.recipes": "recipes", "fastbert_kernels": "kernels/fastbert_kernels"},
    package_data={"fastbert": ["py.typed"], "fastbert_kernels": ["py.typed"], "fastbert.recipes": ["*.yaml"]},
)
