from toolkit import Run, Settings


def test_settings_that_are_shared_hold_no_secret(monkeypatch):
    class Own(Settings):
        hub_token: str = "hf_typed-in"
        sources: tuple[str, ...] = ("https://al:pass@host/a?sig=abc", "--key=in-the-environment")
        max_tokens: int = 5

    monkeypatch.setenv("MY_TOKEN", "in-the-environment")
    shared = Run("any", Own()).shareable_settings()
    assert (shared["hub_token"], shared["max_tokens"]) == ("<redacted>", 5)
    assert shared["sources"] == ["https://<redacted>@host/a?<redacted>", "--key=<redacted>"]
