import pytest
import transformers

from jquant.errors import InputError
from jquant.pipelines.text.languages import needs_languages, translation
from tests.pipelines import checkpoints

_SPECIAL = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
_LETTERS = {token: index for index, (token, _) in enumerate(_SPECIAL + checkpoints.PIECES)}


def nllb(**options):
    return transformers.NllbTokenizer(dict(_LETTERS), [], **options)


def mbart():
    return transformers.MBartTokenizer(_SPECIAL + checkpoints.PIECES)


def mbart50():
    return transformers.MBart50Tokenizer(_SPECIAL + checkpoints.PIECES)


@pytest.mark.parametrize(
    ("build", "source", "target", "token", "option"),
    [
        (nllb, "fra_Latn", "deu_Latn", "deu_Latn", "forced_bos_token_id"),
        (lambda: nllb(legacy_behaviour=True), "fra_Latn", "deu", "deu_Latn", "forced_bos_token_id"),
        (checkpoints.m2m100_tokenizer, "fr", "de", "__de__", "forced_bos_token_id"),
        (mbart, "fr_XX", "de", "de_DE", "decoder_start_token_id"),
        (mbart50, "fr_XX", "de_DE", "de_DE", "forced_bos_token_id"),
    ],
)
def test_language_tokens_go_where_the_tokenizer_puts_them(build, source, target, token, option):
    tokenizer, reference = build(), build()
    reference.src_lang = source
    direction = translation(tokenizer, {}, {}, source, target)
    assert needs_languages(tokenizer)
    assert direction.tokenize(tokenizer, "a dog") == reference("a dog").input_ids != tokenizer("a dog").input_ids
    assert direction.options == {option: tokenizer.convert_tokens_to_ids(token)}
    assert direction.options[option] in direction.hidden and tokenizer.unk_token_id not in direction.hidden


def test_languages_default_only_to_the_checkpoints_own():
    tokenizer = nllb(src_lang="fra_Latn")
    german = {"forced_bos_token_id": tokenizer.convert_tokens_to_ids("deu_Latn")}
    direction = translation(tokenizer, {}, german, None, None)
    assert direction.options == german and direction.source_token == tokenizer.convert_tokens_to_ids("fra_Latn")
    with pytest.raises(InputError, match="Name the target language"):
        translation(tokenizer, {}, {}, None, None)
    with pytest.raises(InputError, match="Name the source language"):
        translation(nllb(), {}, german, None, None)
    with pytest.raises(InputError, match=r"no target language 'zho'; choose from zho_Hans, zho_Hant\."):
        translation(tokenizer, {}, {}, None, "zho")


def test_marian_takes_a_tag_if_it_has_several_targets():
    tokenizer = checkpoints.marian_tokenizer(">>fra<<", ">>spa<<")
    ids = translation(tokenizer, {}, {}, None, "spa").tokenize(tokenizer, "a dog")
    assert ids == [tokenizer.convert_tokens_to_ids(">>spa<<"), *tokenizer("a dog").input_ids]
    with pytest.raises(InputError, match="choose from fra, spa"):
        translation(tokenizer, {}, {}, None, None)


def test_a_model_for_one_pair_refuses_other_languages():
    tokenizer = checkpoints.marian_tokenizer(source_lang="en", target_lang="de")
    assert not needs_languages(tokenizer)
    assert translation(tokenizer, {}, {}, "en", "de").prefix == ""
    with pytest.raises(InputError, match=r"no choice of target language \(it is de\)"):
        translation(tokenizer, {}, {}, None, "fr")
