"""The GPT-2 example agrees with the transformers library, and compiles nothing for each token."""

import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tilegrad as tg
from tilegrad._compiler import program_cache

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
gpt2 = SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "gpt2.py")))
TEXT = "the café is open and the tea is hot\n" * 20


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory, torch, transformers):
    """The folder of a random model with a context of 48, and a tokenizer for TEXT's words."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = tmp_path_factory.mktemp("tiny")
    torch.manual_seed(0)
    sizes = {"vocab_size": 41, "n_positions": 48, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, initializer_range=0.5, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    words = ["end", *sorted(set(TEXT.split()))]
    words += [f"word{number}" for number in range(len(words), config.vocab_size)]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / gpt2.TOKENIZER))
    return folder


def greedy_tokens(model, torch, prompt, count):
    """With no cache: each token comes from the whole text so far."""
    tokens = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            tokens.append(model(torch.tensor([tokens])).logits[0, -1].argmax().item())
    return tokens[len(prompt) :]


@pytest.mark.exhaustive
def test_the_pretrained_model_gives_the_same_logits_and_tokens(torch, transformers):
    folder = gpt2.locate("openai-community/gpt2")
    ours, theirs = gpt2.load(folder).eval(), transformers.GPT2LMHeadModel.from_pretrained(folder)
    text = "In 1843, Ada Lovelace wrote a program for a machine that had not been built."
    prompt = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    found = tg.compile(tg.no_grad()(ours))(np.array([prompt])).numpy()
    expected = theirs(torch.tensor([prompt])).logits.detach().numpy()
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3)
    assert gpt2.Decoder(ours).generate(prompt, 8) == greedy_tokens(theirs, torch, prompt, 8)


@pytest.mark.exhaustive_on("opencl")
def test_more_tokens_and_other_prompts_need_no_more_programs(
    tiny, device, torch, transformers, monkeypatch
):
    programs, compile_graph = [], program_cache.compile_graph

    def counted(*args):
        programs.append(compile_graph(*args))
        return programs[-1]

    decoder = gpt2.Decoder(gpt2.load(tiny).to(device))
    theirs = transformers.GPT2LMHeadModel.from_pretrained(tiny)
    monkeypatch.setattr(program_cache, "compile_graph", counted)
    # All of these have a capacity of 48, and a prompt that is padded to 32.
    jobs = [(range(30), 3), (range(20, 3, -1), 31), (range(32), 16), (range(5, 30), 9)]
    seen = []

    def choose(logits):
        """Tokens that keep changing, which a random model's likeliest do not."""
        seen.append(logits.copy())
        return len(seen) * 7 % 41

    for prompt, count in jobs:
        seen.clear()
        text = [*prompt, *decoder.generate(prompt, count, choose)]
        expected = theirs(torch.tensor([text])).logits[0, len(prompt) - 1 : -1].detach().numpy()
        np.testing.assert_allclose(seen, expected, rtol=0, atol=2e-4)
        assert len(seen) == count and len(programs) == 2
    seen.clear()
    assert decoder.generate(range(30), 9, choose, stop=21) == [7, 14]
    with pytest.raises(ValueError, match="context of 48"):
        decoder.generate([1, 2], 47)


def test_samples_follow_the_softmax_of_the_likeliest():
    logits, sample = np.array([1, -1, 3, 2], np.float32), gpt2.sampler(2.0, 3, seed=0)
    shares = np.bincount([sample(logits) for _ in range(5000)]) / 5000
    expected = np.exp(logits / 2) * [1, 0, 1, 1]
    np.testing.assert_allclose(shares, expected / expected.sum(), atol=0.025)
    assert gpt2.sampler(0.0, 50, seed=0)(logits) == 2


@pytest.fixture
def command(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT, "utf-8-sig", newline="\r\n")

    def run(options):
        common = ["--model", str(tiny), "--device", "cpu", "--length", "8", "--tokens", "6"]
        monkeypatch.setattr(sys, "argv", ["gpt2.py", *common, *options.split()])
        gpt2.main()

    return run


def test_it_learns_a_text_and_saves_a_model_that_others_read(command, capsys, torch, transformers):
    command("text.txt --steps 200 --lr 0.01 --out tuned --prompt café --temperature 0")
    printed = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < losses[0] / 4
    assert printed.endswith("café is open and the tea is\n")
    command("--model tuned --prompt café --temperature 0")
    assert capsys.readouterr().out == "café is open and the tea is\n"
    tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_file("tuned/tokenizer.json")
    theirs = transformers.GPT2LMHeadModel.from_pretrained("tuned")
    made = greedy_tokens(theirs, torch, tokenizer.encode("café").ids, 6)
    assert tokenizer.decode(made) == "is open and the tea is"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("absent.txt", "cannot read absent.txt"),
        ("utf16.txt", "not UTF-8"),
        ("empty.txt", "only 0 tokens"),
        ("text.txt --length 49", "context of 48"),
        ("--tokens 48", "context of 48"),
        ("--out text.txt", "exists"),
        ("--model .", "cannot load .*config.json"),
        ("--model other", "model_type is 'bert'"),
        ("--device abacus", "abacus"),
        ("--top-k 0", "1 or more"),
    ],
)
def test_a_mistake_gets_a_message(options, message, command, capsys):
    Path("utf16.txt").write_text(TEXT, "utf-16")
    Path("empty.txt").touch()
    Path("other").mkdir()
    Path("other/config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(SystemExit, match="2"):
        command(options)
    assert re.search(message, capsys.readouterr().err)
