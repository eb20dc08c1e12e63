# Copy this to .github/workflows/ in a repository that commits a model and its generated project.
# Neither job needs a GPU or CUDA.
name: model

on: [push, pull_request]

permissions:
  contents: read

env:
  # Where nncc comes from: a path, or git+URL@COMMIT. Pin it, since another version writes other code.
  NNCC_SOURCE: ./third_party/nncc
  MODEL: models/lenet5.onnx
  PROJECT: generated/lenet5
  BUILD_FLAGS: --arch sm_87 # those that the project was built with

jobs:
  # The kernels and the host code, run on the CPU against the golden data. It needs no Python.
  golden:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      - name: Golden check
        run: make -C "$PROJECT" BACKEND=cpu check

  drift:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
          submodules: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install nncc
        run: python -m pip install "$NNCC_SOURCE"
      - name: The project is what the model builds
        run: nncc build "$MODEL" -o "$PROJECT" $BUILD_FLAGS --check
      - name: Every launch agrees with the reference
        run: nncc verify "$PROJECT" --backend cpu
      - name: Write the report
        if: ${{ !cancelled() }}
        run: nncc inspect "$PROJECT" --html report.html
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report
          path: report.html
