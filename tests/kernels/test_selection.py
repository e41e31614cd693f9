import dataclasses
import warnings

import pytest
import torch

from gradvalve import kernels
from gradvalve.kernels import selection
from gradvalve.kernels.cpu import library

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def nothing_forced(monkeypatch):
    monkeypatch.delenv("GRADVALVE_KERNELS", raising=False)
    monkeypatch.delenv("GRADVALVE_ISA", raising=False)


@pytest.fixture
def not_built(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "PATH", tmp_path / "native.lib.so")
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    selection._warn_once.cache_clear()


def test_the_native_library_serves_the_cpu_alone():
    assert kernels.backend(CPU) == "cpu", kernels.describe()
    assert kernels.backend(torch.device("meta")) == "foreach"
    assert kernels.describe().startswith(f"cpu (C++; {library.load().instruction_sets[-1]}")


def test_the_environment_forces_a_kernel_and_an_instruction_set(monkeypatch):
    monkeypatch.setenv("GRADVALVE_ISA", "baseline")
    assert kernels.instruction_set() == "baseline"
    monkeypatch.setenv("GRADVALVE_KERNELS", "reference")
    assert kernels.backend(CPU) == "reference"
    assert kernels.describe() == "reference (forced by GRADVALVE_KERNELS)"


def test_forcing_nests_and_is_undone_by_an_error():
    with pytest.raises(KeyError), kernels.forced("reference"):
        with kernels.forced("cpu", isa="baseline"):
            assert (kernels.backend(CPU), kernels.instruction_set()) == ("cpu", "baseline")
        assert kernels.backend(CPU) == "reference"
        raise KeyError
    assert kernels.backend(CPU) == "cpu"


@pytest.mark.parametrize(("variable", "listed"), [("KERNELS", "reference, cpu, triton"), ("ISA", "avx2")])
def test_a_bad_value_lists_the_good_ones(monkeypatch, variable, listed):
    monkeypatch.setenv(f"GRADVALVE_{variable}", "fast")
    with pytest.raises(ValueError, match=f"GRADVALVE_{variable} is 'fast'.*{listed}"):
        kernels.describe()


def test_an_instruction_set_that_the_processor_lacks_is_refused(monkeypatch):
    narrow = dataclasses.replace(library.load(), instruction_sets=("baseline",))
    monkeypatch.setattr(library, "load", lambda: narrow)
    with kernels.forced("cpu", isa="avx512"), pytest.raises(RuntimeError, match="runs only baseline"):
        kernels.instruction_set()


def test_a_missing_library_warns_once(not_built):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [kernels.backend(CPU), kernels.backend(CPU)] == ["reference", "reference"]
    assert len(caught) == 1
    assert "C++ compiler" in str(caught[0].message)
    assert kernels.describe().startswith("reference (the C++ kernels were not built")


def test_a_damaged_library_is_reported(not_built):
    library.PATH.write_text("not a library")
    assert "do not load" in kernels.describe()


def test_a_library_built_from_other_sources_is_not_used(not_built, monkeypatch, tmp_path):
    copy = tmp_path / "src/gradvalve/kernels/cpu/native.lib.so"
    copy.parent.mkdir(parents=True)
    copy.symlink_to(library.Path(library.__file__).with_name(copy.name))
    monkeypatch.setattr(library, "PATH", copy)
    assert kernels.backend(CPU) == "cpu"
    (tmp_path / "csrc").mkdir()
    (tmp_path / "csrc/probe.cpp").write_text("// changed")
    assert "build_ext --inplace" in kernels.describe()


@pytest.mark.parametrize("name", ["cpu", "triton"])
def test_forcing_a_missing_kernel_is_an_error(not_built, monkeypatch, name):
    monkeypatch.setattr(selection, "_has_triton", lambda: False)
    with kernels.forced(name), pytest.raises(RuntimeError, match=f"GRADVALVE_KERNELS={name}, but"):
        kernels.backend(CPU)
