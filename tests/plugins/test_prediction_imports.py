import subprocess
import sys
from pathlib import Path

SPECTRUM = Path(__file__).parents[1] / "model" / "versions" / "star.txt"


def test_bundled_model_predicts_without_scikit_learn_or_pywavelets():
    code = (
        "import sys, stellarlsu; stellarlsu.Model.read('general').predict(sys.argv[1]);"
        "print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code, SPECTRUM], text=True).split()
    assert "stellarlsu.transforms.wavelet_packet.tree" in modules
    assert not {"sklearn", "pywt"} & set(modules)
