# For rattler-build, with conda-forge as the channel.
package:
  name: mpiscope
  version: "0.3.0"

source:
  path: ..

build:
  skip: not linux
  script:
    # conda-forge lacks this table of MPI's functions. It is needed only here, so pip fetches it.
    - PIP_NO_INDEX=0 python -m pip install --target "$SRC_DIR/.tables" "pympistandard>=0.2,<0.3"
    - PYTHONPATH="$SRC_DIR/.tables" python -m pip install --no-deps --no-build-isolation .

requirements:
  build:
    - ${{ compiler("c") }}
    - sysroot_${{ target_platform }} 2.17.*
    - cmake
    - ninja
  host:
    - python
    - pip
    - scikit-build-core >=1.0
  run:
    - python
    # conda-forge has no perfetto, which only the export in that format needs.
    - bokeh >=3.9
    - cloudpickle >=3
    - cryptography >=42
    - ipyparallel >=9.2
    - markupsafe >=3
    - mpi4py >=4.1
    - msgspec >=0.19
    - numpy >=2
    - panel >=1.9.6
    - panel-material-ui >=0.16
    - polars >=2
    - psutil >=6
    - pystack >=1.7
    - pyzmq >=26
    - rich >=13
    - tornado >=6.4
    - typer >=0.15

tests:
  - script: mpiscope doctor

about:
  summary: See what an MPI program is doing while it does it, in Jupyter
  license: BSD-3-Clause
  license_file: LICENSE
