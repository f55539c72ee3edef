# From a clone:  conda env create -f environment.yml  (or micromamba)
# For a GPU, change `test` below to `tools,cu12` or `tools,cu13`, as the driver allows.
name: flashkm-numba
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - numba>=0.61
  - numpy>=2.0
  - pillow
  - psutil
  - scikit-learn>=1.6
  - scipy
  - tqdm
  - pip
  - pip:
      # The CUDA compiler comes from PyPI, which has its current release.
      - --editable .[lab,test]
