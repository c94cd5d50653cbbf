"""With real TensorFlow, which is the judge of every converted model. Skipped without it."""

import runpy

import numpy as np
import pytest

import quantizer
from quantizer import DataError, ModelError
from tests.support.judges import ROOT

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")

X = np.random.default_rng(0).normal(size=(16, 6, 4)).astype(np.float32)
Y = np.arange(16) % 3


def quantized(model, calib=X):
    return quantizer.quantize(model, calib, effort="fast")


def outputs(model, *inputs, **options):
    runtime = quantizer.Runtime(model, device="litert")
    rows = [runtime.run([each[None] for each in row], **options) for row in zip(*inputs, strict=True)]
    return np.concatenate([next(iter(row.values())) for row in rows])


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    body = [layers.Conv1D(8, 3, activation="relu"), layers.Dropout(0.5), layers.Flatten(), layers.Dense(3)]
    return keras.Sequential([keras.Input((6, 4), name="signal"), *body])


@pytest.fixture(scope="module")
def loaded(model):
    return quantizer.load(model)


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    model.export(folder / "model", verbose=False)
    model.save(folder / "model.keras")
    return folder


MODELS = {
    "Keras model": lambda model, saved: model,
    "Keras file": lambda model, saved: saved / "model.keras",
    "SavedModel folder": lambda model, saved: str(saved / "model"),
    "SavedModel": lambda model, saved: tf.saved_model.load(saved / "model"),
    "converter": lambda model, saved: tf.lite.TFLiteConverter.from_keras_model(model),
    "converter's bytes": lambda model, saved: tf.lite.TFLiteConverter.from_keras_model(model).convert(),
    "concrete function": lambda model, saved: tf.function(model).get_concrete_function(X[:1]),
}


@pytest.mark.parametrize("form", MODELS)
def test_each_form_of_a_model_is_quantized_in_silence(form, model, saved, capfd):
    source, expected = MODELS[form](model, saved), np.asarray(model(X))
    capfd.readouterr()
    result = quantized(source)
    assert capfd.readouterr() == ("", "")
    np.testing.assert_allclose(outputs(result.to_bytes(), X), expected, atol=0.05)
    assert result.report.float_operators == 0


def representative_dataset():
    for row in tf.data.Dataset.from_tensor_slices(X).batch(1):
        yield [row]


DATA = {
    "tensor": lambda: tf.constant(X),
    "tf.data": lambda: tf.data.Dataset.from_tensor_slices(X),
    "tf.data in batches": lambda: tf.data.Dataset.from_tensor_slices(X).batch(5),
    "tf.data with labels": lambda: tf.data.Dataset.from_tensor_slices(({"signal": X}, Y)).batch(5),
    "representative_dataset": lambda: representative_dataset,
    "one-shot generator": representative_dataset,
}


@pytest.mark.parametrize("form", DATA)
def test_each_form_of_data_gives_the_same_model_in_silence(form, loaded, capfd):
    calib = DATA[form]()
    capfd.readouterr()
    result = quantized(loaded, calib)
    assert capfd.readouterr() == ("", "")
    assert (result.report.samples, result.to_bytes()) == (16, quantized(loaded).to_bytes())


def test_compare_takes_a_keras_model_and_labelled_batches(model, loaded):
    labels = np.argmax(model(X), axis=1)
    data = tf.data.Dataset.from_tensor_slices((X, labels)).batch(5)
    comparison = quantizer.compare(model, quantized(loaded).to_bytes(), data, device="litert")
    assert (comparison.samples, comparison.float_model.top1) == (16, 100)


def test_inputs_keep_the_order_that_they_have_in_keras():
    inputs = [keras.Input((4,), name=name) for name in ("z", "a", "m")]
    model = keras.Model(inputs, inputs[0] + 2 * inputs[1] - 4 * inputs[2])
    values = [X[:, 0], X[:, 1], X[:, 2]]
    np.testing.assert_allclose(outputs(quantizer.load(model), *values), model(values), atol=1e-5)


def test_outputs_keep_the_order_that_they_have_in_keras():
    x, sizes = tf.keras.Input((4,)), [7, 2, 5, 3]
    heads = tf.keras.Model(x, [tf.keras.layers.Dense(size)(x) for size in sizes])
    results = quantizer.Runtime(quantizer.load(heads), "litert").run([X[:1, 0]])
    assert [values.shape[1] for values in results.values()] == sizes
    np.testing.assert_allclose(results["output_2"], heads(X[:1, 0])[2], atol=1e-5)


def test_a_recurrent_model_gets_a_fixed_batch():
    model = keras.Sequential([keras.Input((6, 4)), keras.layers.GRU(3)])
    np.testing.assert_allclose(outputs(quantized(model).to_bytes(), X), model(X), atol=0.08)


def test_a_loaded_saved_model_keeps_its_signatures(tmp_path):
    spec = tf.TensorSpec((1, 6, 4))
    signatures = {
        f.__name__: tf.function(lambda x, f=f: f(x), input_signature=[spec]) for f in (tf.tanh, tf.sin)
    }
    tf.saved_model.save(tf.Module(), tmp_path, signatures)
    converted = quantizer.load(tf.saved_model.load(tmp_path))
    np.testing.assert_allclose(outputs(converted, X, signature="sin"), np.sin(X), atol=1e-5)
    np.testing.assert_allclose(outputs(converted, X, signature="tanh"), np.tanh(X), atol=1e-5)


def test_refusals_are_typed_and_name_their_cause(model, loaded, tmp_path):
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    (tmp_path / "saved_model.pb").write_text("damaged")
    for cause, source in {
        "no builtin operator for MatrixInverse": tf.function(tf.linalg.inv).get_concrete_function(X[0, :4]),
        "no input shape yet": keras.Sequential([keras.layers.Dense(1)]),
        "leave its `optimizations` empty": converter,
        "not a whole model": keras.layers.Dense(1),
        "TensorFlow cannot convert": tmp_path,
    }.items():
        with pytest.raises(ModelError, match=cause):
            quantizer.load(source)
    with pytest.raises(DataError, match="repeats without end"):
        quantized(loaded, tf.data.Dataset.from_tensor_slices(X).repeat())


def test_the_export_example(model, tmp_path):
    runpy.run_path(str(ROOT / "examples" / "export_keras.py"))["export"](model, X, tmp_path)
    np.testing.assert_allclose(outputs(tmp_path / "model.int8.tflite", X), model(X), atol=0.05)
