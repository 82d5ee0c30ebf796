"""Preset names that can be used instead of a provider's base URL."""

from typing import NamedTuple


class Preset(NamedTuple):
    base_url: str
    api_key_env: str | None


PRESETS = {
    "openai": Preset("https://api.openai.com/v1", "OPENAI_API_KEY"),
    "anthropic": Preset("https://api.anthropic.com/v1", "ANTHROPIC_API_KEY"),
    "deepseek": Preset("https://api.deepseek.com/v1", "DEEPSEEK_API_KEY"),
    "gemini": Preset("https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY"),
    "openrouter": Preset("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    "zhipu": Preset("https://open.bigmodel.cn/api/paas/v4", "ZHIPU_API_KEY"),
    "moonshot": Preset("https://api.moonshot.ai/v1", "MOONSHOT_API_KEY"),
    "ollama": Preset("http://127.0.0.1:11434/v1", None),
}
# The base URL that Codex uses instead of OpenAI's API after a ChatGPT sign-in.
CHATGPT_URL = "https://chatgpt.com/backend-api/codex"
