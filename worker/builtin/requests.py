"""OpenAI's request bodies, checked and turned into prompts and sampling settings."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from kvstore.http import ApiError
from worker.builtin.sampling import Sampling

MAX_CHOICES = 128
_Count = Annotated[int, Meta(ge=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Alternatives = Annotated[int, Meta(ge=0, le=20)]
_Stop = Annotated[str, Meta(min_length=1, max_length=1024)]

# Ignoring one of these would answer another question than the one asked.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "prompt_embeds": (),
    "suffix": ("",),
    "echo": (False,),
    "best_of": (1,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Request(msgspec.Struct, kw_only=True):
    model: str
    max_tokens: _Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    seed: int | None = None
    n: _Count | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=32)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    ignore_eos: bool = False
    return_token_ids: bool | None = None
    cache_salt: str | None = None

    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def token_limit(self) -> int | None:
        return self.max_tokens

    def alternatives(self) -> int | None:
        raise NotImplementedError

    def sampling(self, prompt_tokens: int, max_length: int, choice: int) -> Sampling:
        limit, room = self.token_limit(), max_length - prompt_tokens
        if room < (limit or 1):
            raise ApiError(
                400,
                f"This model's maximum context length is {max_length} tokens, but the prompt has "
                f"{prompt_tokens} and the answer needs {limit or 1}. Shorten one of them.",
                "context_length_exceeded",
            )
        return Sampling(
            max_tokens=limit or room,
            temperature=1.0 if self.temperature is None else self.temperature,
            top_p=1.0 if self.top_p is None else self.top_p,
            top_k=self.top_k or 0,
            seed=None if self.seed is None else self.seed + choice,
            presence_penalty=self.presence_penalty or 0.0,
            frequency_penalty=self.frequency_penalty or 0.0,
            logit_bias=self.logit_bias or {},
            logprobs=self.alternatives(),
            ignore_eos=self.ignore_eos,
        )


class CompletionRequest(Request, kw_only=True):
    prompt: str | list[int | str | list[int]]
    max_tokens: _Count | None = 16
    logprobs: _Alternatives | None = None
    add_special_tokens: bool = True

    def alternatives(self) -> int | None:
        return self.logprobs

    def prompts(self) -> list[str | list[int]]:
        prompt: Any = self.prompt
        if isinstance(prompt, str) or (kinds := set(map(type, prompt))) <= {int}:
            return [prompt]
        if int in kinds:
            raise ApiError(400, "`prompt` mixes token ids with whole prompts.", param="prompt")
        return list(prompt)


class AdapterRequest(msgspec.Struct):
    lora_name: str
    lora_path: str = ""


class TextPart(msgspec.Struct):
    type: str
    text: str | None = None


class Message(msgspec.Struct):
    role: Annotated[str, Meta(pattern="^(system|developer|user|assistant|tool)$")]
    content: str | list[TextPart] | None = None
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        content = self.content
        if isinstance(content, list):
            if any(part.type != "text" or part.text is None for part in content):
                raise ApiError(400, "The built-in engine takes only text parts.", param="messages")
            content = "\n".join(part.text or "" for part in content)
        named = {"name": self.name} if self.name else {}
        return {"role": self.role, "content": content or "", **named}


class ChatRequest(Request, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: _Count | None = None
    logprobs: bool | None = None
    top_logprobs: _Alternatives | None = None
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] | None = None

    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def alternatives(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None


Unsupported = msgspec.defstruct("Unsupported", [(name, Any, None) for name in _NEUTRAL])


def refuse_unsupported(fields: msgspec.Struct) -> None:
    for name, value in msgspec.structs.asdict(fields).items():
        if value is not None and value not in _NEUTRAL[name]:
            raise ApiError(400, f"The built-in engine does not support `{name}`.", param=name)
