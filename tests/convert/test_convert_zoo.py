"""Real models convert with no rules, to within 1e-5 on a sample that the converter has not seen."""

import pytest
import zoo

import jaxckpt

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", zoo.SMALL)
def test_small_model_converts_into_the_flax_class_of_transformers(name):
    conversion, error, _ = zoo.convert(entry := zoo.SMALL[name]())
    assert max(error, conversion.error) <= 1e-5
    assert conversion.report.differences == []
    entry.source.load_state_dict(conversion.to_torch(), strict=True)


@pytest.mark.parametrize("name", zoo.SMALL)
def test_small_models_state_dict_converts_by_name(name):
    entry = zoo.SMALL[name]()
    entry.source = entry.source.state_dict()
    assert zoo.convert(entry)[1] <= 1e-5


def downloaded(name):
    try:
        return zoo.PRETRAINED[name]()
    except OSError as error:
        pytest.skip(f"The Hugging Face Hub is out of reach: {error}")


@pytest.mark.parametrize("name", zoo.PRETRAINED)
def test_pretrained_model_converts_into_an_ordinary_flax_model(name):
    conversion, error, _ = zoo.convert(downloaded(name))
    assert max(error, conversion.error or 0) <= 1e-5
    assert (conversion.error is None) == ("file alone" in name)


def test_pretrained_gpt2_with_the_wrong_head_count_is_refused():
    entry = downloaded("distilbert/distilgpt2, Linen")
    entry.target = entry.target.clone(heads=8)
    with pytest.raises(
        jaxckpt.ConversionError, match=r"Attention_0/out.*\n.*Pass num_heads=12"
    ) as caught:
        zoo.convert(entry)
    assert "5 later places" in str(caught.value)
