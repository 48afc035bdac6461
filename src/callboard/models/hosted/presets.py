"""What each provider's endpoint can do, as data. Every entry is an option that a user can override."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Preset:
    protocol: str
    url: str
    url_variable: str
    key_variables: tuple[str, ...]
    domains: tuple[str, ...]  # the provider's own, which alone are sent a key from the environment
    price_list: str = ""  # its id in genai-prices
    # Options by a pattern that the start of the model's name matches; later entries win.
    options: dict[str, dict[str, Any]] = field(default_factory=dict)


_NATIVE_OUTPUT = {"output": "schema", "output_with_tools": "schema"}
_OPENAI = ("https://api.openai.com/v1", "OPENAI_BASE_URL", ("OPENAI_API_KEY",), ("openai.com",), "openai")
_OLD_GPT = {r"gpt-(3|4$|4-|4o-2024-05)": {"output": "tool", "output_with_tools": "tool"}}
_JSON_MODE_ONLY = {"output": "json", "pdfs": False}

PRESETS = {
    "openai": Preset(
        "responses", *_OPENAI, {"": _NATIVE_OUTPUT, r"gpt-[6-9]": {"system_as_input": True}, **_OLD_GPT}
    ),
    "openai-chat": Preset(
        "chat",
        *_OPENAI,
        {
            "": {**_NATIVE_OUTPUT, "max_tokens_field": "max_completion_tokens"},
            r"o\d|gpt-[5-9]": {"max_stops": 0},
            r"gpt-(5\.[4-9]|[6-9])": {"reasons_with_tools": False},
            r"gpt-(6(\.\d+)?-astra|6\.\d+-sol)": {"reasons_with_tools": True},  # they cannot stop reasoning
            **_OLD_GPT,
        },
    ),
    "anthropic": Preset(
        "anthropic",
        "https://api.anthropic.com",
        "ANTHROPIC_BASE_URL",
        ("ANTHROPIC_API_KEY",),
        ("anthropic.com",),
        "anthropic",
        {
            "": {"output": "tool", "max_tokens": 8192, "cache": True, "max_unions": 16},
            r"claude-[a-z]+-(4-[5-9]|[5-9])": {**_NATIVE_OUTPUT, "max_tokens": 16384},
            r"claude-3-[a-z]": {"max_tokens": 4096},
        },
    ),
    "google": Preset(
        "gemini",
        "https://generativelanguage.googleapis.com",
        "GOOGLE_GEMINI_BASE_URL",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        ("googleapis.com",),
        "google",
        {"": {"output": "schema", "schemas": "gemini", "max_stops": 5}, r"gemini-[3-9]": _NATIVE_OUTPUT},
    ),
    "deepseek": Preset(
        "chat",
        "https://api.deepseek.com",
        "DEEPSEEK_BASE_URL",
        ("DEEPSEEK_API_KEY",),
        ("deepseek.com",),
        "deepseek",
        {
            "": {**_JSON_MODE_ONLY, "images": False, "needs_reasoning": True},
            r"deepseek-(flash|.*vision)": {"images": True},
        },
    ),
    "qwen": Preset(
        "chat",
        "https://dashscope.aliyuncs.com/compatible-mode/v1",
        "DASHSCOPE_BASE_URL",
        ("DASHSCOPE_API_KEY",),
        tuple(f"{host}.aliyuncs.com" for host in ("dashscope", "dashscope-intl", "dashscope-us", "maas")),
        options={
            "": {
                # Its thinking models refuse plain requests and JSON mode.
                "output": "tool",
                "stream": "always",
                "schemas": "inline",
                "pdfs": False,
                # It words its limit of tokens a minute as OpenAI words an empty account.
                "throttle_errors": r"insufficient_quota|allocated quota",
                "quota_errors": r"(free|hour|week|month) allocated quota|free.?(tier|quota)|overdue",
            }
        },
    ),
    "kimi": Preset(
        "chat",
        "https://api.moonshot.cn/v1",
        "MOONSHOT_BASE_URL",
        ("MOONSHOT_API_KEY",),
        ("moonshot.cn", "moonshot.ai"),
        "moonshotai",
        {"": {**_JSON_MODE_ONLY, "schemas": "kimi", "needs_reasoning": True, "call_ids": r"[\w.:-]+"}},
    ),
    "glm": Preset(
        "chat",
        "https://open.bigmodel.cn/api/paas/v4",
        "ZAI_BASE_URL",
        ("ZAI_API_KEY", "ZHIPUAI_API_KEY"),
        ("bigmodel.cn", "z.ai"),
        "zhipuai",
        {
            "": {**_JSON_MODE_ONLY, "images": False, "max_stops": 1},
            r"glm-[\d.]+v": {"images": True, "output": "prompt"},
            r"glm-(5\.[3-9]|[6-9])[\d.]*-flash": {"images": True},
        },
    ),
    "openrouter": Preset(
        "chat",
        "https://openrouter.ai/api/v1",
        "OPENROUTER_BASE_URL",
        ("OPENROUTER_API_KEY",),
        ("openrouter.ai",),
        "openrouter",
        {
            "anthropic/": {"cache": True},
            "google/": {"schemas": "gemini"},
            "qwen/": {"schemas": "inline"},
            "moonshotai/": {"schemas": "kimi"},
        },
    ),
    "ollama": Preset(
        "chat",
        "http://127.0.0.1:11434/v1",
        "OLLAMA_BASE_URL",
        ("OLLAMA_API_KEY",),
        ("ollama.com",),
        options={"": {"schemas": "inline", "pdfs": False}},
    ),
    "vllm": Preset(
        "chat",
        "http://127.0.0.1:8000/v1",
        "VLLM_BASE_URL",
        ("VLLM_API_KEY",),
        (),
        options={"": {"pdfs": False}},
    ),
}

# What holds for a family of models whoever serves it, by a pattern found anywhere in the name.
FAMILIES: dict[str, dict[str, Any]] = {
    "claude": {"parameter_names": r"[A-Za-z0-9_.-]{1,64}"},
    "glm-": {"schemas": "inline"},  # it writes an argument behind a $ref as text
}

# If a request is refused in these words, it is sent again with this option, unless the user has set it.
# The last column says whether later requests keep the option.
_STALE = r"bound to a different conversation|invalid .?(signature|data).? in .?(redacted_)?thinking"
_TOO_COMPLEX = r"too many .*(union types|optional param)|schema is too complex|grammar is too large"
CONCESSIONS: list[tuple[str, str, Any, bool]] = [
    (r"bound to a different conversation", "stale_thinking", "drop", True),
    (_STALE + r"|block_binding|thinking-binding", "stale_thinking", "strip", False),
    (r"reasoning_content.*(passed back|missing)|missing.*reasoning_content", "needs_reasoning", True, True),
    (r"reasoning.effort.*not support\w*\W+none|unsupported value.*none", "reasons_with_tools", True, True),
    (_TOO_COMPLEX, "max_unions", 0, False),
    (r"HTTP 4.*(stream_options|include_usage|\bstream(ing)?\b|流式)", "stream", "never", True),
]

MODEL_LISTS = {
    "openai": "https://developers.openai.com/api/docs/models",
    "anthropic": "https://docs.anthropic.com/en/docs/models-overview",
    "google": "https://ai.google.dev/gemini-api/docs/models",
    "deepseek": "https://api-docs.deepseek.com/quick_start/pricing",
    "qwen": "https://help.aliyun.com/zh/model-studio/models",
    "kimi": "https://platform.moonshot.cn/docs",
    "glm": "https://docs.bigmodel.cn/cn/guide/start/model-overview",
    "openrouter": "https://openrouter.ai/models",
    "ollama": "the output of `ollama list`",
}
