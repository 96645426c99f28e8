"""The requests of OpenAI's API that the server carries out. Any other field is refused by name, and never ignored."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from .generation import Sampling, Writer

MAX_CHOICES = 128
_MAX_MESSAGES = 4096
_MAX_BIASES = 16_384
# Pydantic would otherwise describe every wrong item of a list, once for each type that the field may have.
_FAIL_FAST = Field(fail_fast=True)
_Tokens = Annotated[list[int], _FAIL_FAST]
_Stop = Annotated[str, Field(min_length=1, max_length=1000)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_BiasedToken = Annotated[int, Field(gt=-(2**31), lt=2**31)]  # Unbounded keys could be chosen to have colliding hashes.
# Clients send these values by default. They ask for no feature, so they are accepted and dropped.
_NO_OP_VALUES: dict[str, list[object]] = {
    "best_of": [1],
    "logprobs": [False],
    "parallel_tool_calls": [False, True],
    "response_format": [{"type": "text"}],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none"],
    "tools": [[]],
    "tool_calls": [[]],
    "annotations": [[]],
}


def _is_no_op(name: str, value: object) -> bool:
    if name in _NO_OP_VALUES and any(type(value) is type(each) and value == each for each in _NO_OP_VALUES[name]):
        return True
    return value is None


def _at_most(limit: int) -> BeforeValidator:
    """Refuses a longer list or object before any of its items is looked at."""

    def check(value: object) -> object:
        if isinstance(value, list | dict) and len(value) > limit:
            raise ValueError(f"it has {len(value):,} items, but the limit is {limit:,}")
        return value

    return BeforeValidator(check)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_no_op_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        known = cls.model_fields
        asked = {name: value for name, value in fields.items() if not _is_no_op(name, value)}
        # One unknown field is enough to refuse the request.
        first_unknown = next((name for name in asked if name not in known), None)
        return {name: value for name, value in asked.items() if name in known or name == first_unknown}


class _StreamOptions(_Strict):
    include_usage: bool = False


class Request(_Strict):
    model: str
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Annotated[_Stop | list[_Stop], _at_most(16)] = []
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    logit_bias: Annotated[dict[_BiasedToken, _Bias], _at_most(_MAX_BIASES)] = {}
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    user: str = ""  # This field is accepted, and has no effect.

    def prompts(self, writer: Writer) -> list[list[int]]:
        raise NotImplementedError

    def sampling(self, choice: int) -> Sampling:
        """Returns the sampling settings. Each of a prompt's `n` choices has a seed of its own."""
        return Sampling(
            self.max_tokens,
            self.temperature,
            self.top_p,
            None if self.seed is None else self.seed + choice,
            [self.stop] if isinstance(self.stop, str) else self.stop,
            self.frequency_penalty,
            self.presence_penalty,
            self.logit_bias,
        )


class Completion(Request):
    prompt: str | Annotated[list[str], _FAIL_FAST] | _Tokens | Annotated[list[_Tokens], _FAIL_FAST]
    echo: bool = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _not_too_many(cls, prompt: object) -> object:
        if isinstance(prompt, list) and len(prompt) > MAX_CHOICES and isinstance(prompt[0], str | list):
            raise ValueError(f"it asks for {len(prompt):,} completions, but the limit is {MAX_CHOICES}")
        return prompt

    @property
    def given(self) -> list[Any]:
        """Returns each prompt, as text or as tokens."""
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    def prompts(self, writer: Writer) -> list[list[int]]:
        if (count := len(self.given) * self.n) > MAX_CHOICES:
            raise ValueError(f"prompt and n ask for {count:,} completions, but the limit is {MAX_CHOICES}.")
        return [writer.prompt(each) if isinstance(each, str) else writer.checked(each) for each in self.given]


class _TextPart(_Strict):
    type: Literal["text"]
    text: str


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[_TextPart], _FAIL_FAST]

    def for_template(self) -> dict[str, str]:
        content = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": content}


class _TemplateSwitches(_Strict):
    enable_thinking: bool | None = None


class Chat(Request):
    messages: Annotated[list[_Message], Field(min_length=1, fail_fast=True), _at_most(_MAX_MESSAGES)]
    max_completion_tokens: int | None = Field(None, ge=1)
    chat_template_kwargs: _TemplateSwitches = _TemplateSwitches()  # vLLM uses the same field name.

    def model_post_init(self, context: object) -> None:
        self.max_tokens = self.max_completion_tokens or self.max_tokens

    def prompts(self, writer: Writer) -> list[list[int]]:
        switches = self.chat_template_kwargs.model_dump(exclude_none=True)
        return [writer.chat_prompt([message.for_template() for message in self.messages], **switches)]
