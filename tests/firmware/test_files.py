"""The command, and its files as a firmware engineer uses them."""

import json
import shutil
import sys

import pytest

import quantizer
from quantizer._cli import compile as command
from quantizer._cli import main
from quantizer._firmware.isa import CPUS
from tests.support import programs
from tests.support.boards import EXAMPLE, call, quantized_case, require_tools, run_program
from tests.support.judges import Parsed
from tests.support.net import Net

AWKWARD_NAME = 'a "b" */ ??/ \\\n\xe9'
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]


@pytest.fixture(scope="module")
def classifier():
    net = Net()
    scores = net.softmax(net.dense(net.input(1, 20, name=AWKWARD_NAME), 4))
    return quantized_case("", net, [scores]).content


def run(*words):
    with pytest.raises(SystemExit) as stop:
        main(["compile", *map(str, words)])
    return stop.value.code


def test_the_command_reports_what_the_linker_sees(classifier, tmp_path, capsys):
    require_tools("cortex-m4")
    (tmp_path / "m.tflite").write_bytes(classifier)
    assert (
        run(tmp_path / "m.tflite", "--cpu", "cortex-m4", "-o", tmp_path / "a/b", "--name", "kws", "--json")
        == 0
    )
    report = json.loads(capsys.readouterr().out)
    assert sorted(path.name for path in (tmp_path / "a/b").iterdir()) == sorted(report["files"])
    text, data, bss = call(tmp_path, "arm-none-eabi-size", "a/b/kws.o").stdout.split()[6:9]
    assert (int(text), int(data), int(bss)) == (report["flash_bytes"], 0, 0)
    symbols = call(tmp_path, "arm-none-eabi-nm", "--extern-only", "a/b/kws.o").stdout.decode().splitlines()
    assert [line[9:] for line in symbols] == ["T kws_input", "T kws_output", "T kws_reset", "T kws_run"]


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("", 2, "needs a cpu"),
        ("--cpu cortex-m4 --name 3d", 2, "a letter first"),
        ("--cpu cortex-m0plus --float-abi hard", 2, "no hard float ABI"),
        ("--cpu cortex-m4 --max-ram 64k", 2, "such as 65536"),
        ("--cpu cortex-m4 --max-flash 100", 1, "bytes of flash"),
    ],
)
def test_a_refusal_writes_nothing(flags, status, message, classifier, tmp_path, capsys):
    (tmp_path / "m.tflite").write_bytes(classifier)
    assert run(tmp_path / "m.tflite", "-o", tmp_path / "out", *flags.split()) == status
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_the_help_lists_every_cpu():
    assert command.CPUS.split() == list(CPUS)


def test_two_models_pass_their_self_tests_in_c99_and_in_cpp(classifier, tmp_path):
    require_tools("x86-64")
    net = Net()
    stateful = net.build(programs.variable(net))
    first, second = (
        quantizer.compile(m, "x86-64", name=n) for m, n in ((classifier, "one"), (stateful, "two"))
    )
    first.save(tmp_path), second.save(tmp_path)
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "one.h"
        #include "two.h"
        static unsigned char arena[ONE_ARENA_BYTES + TWO_ARENA_BYTES] __attribute__((aligned(16)));
        int main(void) {
          int shape[] = ONE_INPUT_0_SHAPE, first = one_self_test(arena), second = two_self_test(arena);
          printf("%d %d %d %d %a %d ", first, second, !one_input(arena, 1), shape[1], ONE_INPUT_0_SCALE,
                 ONE_INPUT_0_ZERO_POINT);
          return printf("%s", ONE_INPUT_0_NAME) < 0;
        }
    """)
    sources, (tensor,) = ["main.c", "one_self_test.c", "two_self_test.c"], Parsed(classifier).inputs
    for language in (["-std=c99"], ["-x", "c++"])[: 1 + bool(shutil.which("c++"))]:
        printed = run_program(
            tmp_path, "x86-64", [*sources, "-x", "none", "one.o", "two.o"], flags=[*language, *STRICT]
        )
        *checks, scale, zero_point, name = printed.split(" ", 6)
        assert checks == ["0", "0", "1", "20"]
        assert ((float.fromhex(scale), int(zero_point)), name) == (tensor.params, AWKWARD_NAME)

    # With other weights behind the same headers, both fail.
    quantizer.compile(stateful.replace(b"fff?", b"333?"), "x86-64", name="two").save(tmp_path / "other")
    weights = Parsed(classifier).one("FULLY_CONNECTED").inputs[1].data
    quantizer.compile(classifier.replace(weights, weights[::-1]), "x86-64", name="one").save(
        tmp_path / "other"
    )
    assert run_program(tmp_path, "x86-64", [*sources, "other/one.o", "other/two.o"]).startswith("1 1 ")


def test_the_cmake_example_runs(classifier, tmp_path):
    require_tools("cortex-m55")
    if not shutil.which("cmake"):
        pytest.skip("CMake is not installed")
    (tmp_path / "m.tflite").write_bytes(classifier)
    settings = (
        f"-DMODEL={tmp_path / 'm.tflite'}",
        "-DCPU=cortex-m55",
        f"-DQUANTIZE={sys.executable};-m;quantizer",
    )
    call(tmp_path, "cmake", "-S", EXAMPLE, "-B", "build", *settings)
    assert (
        b"self-test passed\nclass " in call(tmp_path, "cmake", "--build", "build", "--target", "run").stderr
    )


def test_the_files_for_tflite_micro(classifier, tmp_path):
    require_tools("x86-64")
    runtime = pytest.importorskip("tflite_micro").runtime
    firmware = quantizer.compile(classifier, format="tflite-micro", name="net")
    firmware.save(tmp_path)
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "net.h"
        int main(void) {
          printf("%d %d ", (int)((uintptr_t)net_data % 16), NET_ARENA_BYTES);
          for (int at = 0; at < NET_DATA_BYTES; at++) printf("%02x", net_data[at]);
        }
    """)
    misalignment, arena, data = run_program(
        tmp_path, "x86-64", ["main.c", "net_data.c"], flags=["-std=c99", *STRICT]
    ).split()
    assert (misalignment, bytes.fromhex(data)) == ("0", classifier)
    runtime.Interpreter.from_bytes(classifier, arena_size=int(arena)).invoke()
    resolver = firmware.files["net_resolver.h"].decode()
    assert all(
        part in resolver for part in ("Resolver<2>", "resolver.AddFullyConnected()", "resolver.AddSoftmax()")
    )


# tflite-micro's C++ library is in no package. These are the declarations that the generated code relies on.
INTERPRETER = """
#pragma once
#include <cstddef>
#include <cstdint>
enum TfLiteStatus { kTfLiteOk, kTfLiteError };
struct TfLiteTensor { union { void *data; } data; };
namespace tflite {
struct Model; struct MicroOpResolver {};
const Model *GetModel(const void *);
template <unsigned> struct MicroMutableOpResolver : MicroOpResolver {
  TfLiteStatus AddAdd(), AddMul(), AddCallOnce(), AddVarHandle(), AddReadVariable(), AddAssignVariable();
};
struct MicroAllocator { static MicroAllocator *Create(uint8_t *, size_t); };
struct MicroResourceVariables { static MicroResourceVariables *Create(MicroAllocator *, int); };
struct MicroInterpreter {
  MicroInterpreter(const Model *, const MicroOpResolver &, MicroAllocator *,
                   MicroResourceVariables * = nullptr);
  TfLiteStatus AllocateTensors(), Invoke();
  TfLiteTensor *input(size_t), *output(size_t);
};
}
"""


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
def test_the_interpreter_wrapper_is_valid_cpp(tmp_path):
    net = Net()
    quantizer.compile(net.build(programs.variable(net)), format="tflite-micro").save(tmp_path)
    headers = tmp_path / "tensorflow/lite/micro"
    headers.mkdir(parents=True)
    (headers / "micro_mutable_op_resolver.h").write_text(INTERPRETER)
    for name in ("micro_interpreter.h", "micro_resource_variable.h"):
        (headers / name).touch()
    call(tmp_path, "c++", "-std=c++17", *STRICT, "-I.", "-fsyntax-only", "model.cc", "model_self_test.c")
    assert "Create(allocator, 1)" in (tmp_path / "model.cc").read_text()


@pytest.mark.parametrize("name", ["math", "Features", "stdint"])
def test_a_name_may_not_hide_a_header_of_the_c_library(classifier, name):
    with pytest.raises(quantizer.OptionError, match="header of the C library"):
        quantizer.compile(classifier, "x86-64", name=name)
