from types import SimpleNamespace

from tokenizers import Tokenizer, decoders, models

from testbed.models import byte_tokenizer
from worker.builtin.text import TextStream


def streamed(backend, prompt, answer):
    text = TextStream(SimpleNamespace(backend=backend), prompt, [])
    return "".join(text.add(token, last=False) for token in answer)


def test_a_prompt_cut_in_mid_character_stays_out_of_the_answer():
    backend = byte_tokenizer().backend_tokenizer
    assert streamed(backend, backend.encode("hello é").ids[:-1], backend.encode("né").ids) == "né"


def test_stray_bytes_do_not_end_an_answer():
    pieces = ["▁a", "<0x0A>", "<0xF0>"]
    backend = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    assert streamed(backend, [0], [1, 2, 0, 0]) == "\n a a"
