# From a clone:  conda env create -f environment.yml  (or micromamba)
# For a GPU, change `compiler` below to `cu12` or `cu13`, whichever the driver runs.
name: flashkm-numba
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - numba>=0.61
  - numpy>=2.0
  - pillow
  - scikit-learn>=1.6
  - scipy
  - tqdm
  - pip
  - pip:
      # The CUDA compiler comes from PyPI, which has its current release.
      - --editable .[lab,compiler]
