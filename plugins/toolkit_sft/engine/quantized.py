"""Base models that were published quantized: how they are loaded, and what they cannot do."""

from collections.abc import Iterator
from copy import deepcopy
from functools import cached_property
from typing import Any

import torch
from transformers.quantizers.auto import AutoHfQuantizer

from toolkit import Finding
from toolkit_sft.settings import Model

_ORIGINAL = "Give the model that it was made from, and --load-in-4bit if memory is short."
_WITHOUT_DORA = ("aqlm", "awq", "eetq", "gptq")  # peft raises an error as it wraps their layers.


class Quantized:
    def __init__(self, values: dict[str, Any], settings: Model) -> None:
        self._values, self._settings = values, settings
        self._bits = values.get("bits")
        if values.get("load_in_4bit") or values.get("load_in_8bit"):
            self._bits = 4 if values.get("load_in_4bit") else 8
        self._method = values.get("quant_method") or "bitsandbytes"

    @staticmethod
    def of(config: Any, settings: Model) -> "Quantized | None":
        for part in (config, config.get_text_config()):
            if values := getattr(part, "quantization_config", None):
                return Quantized(values if isinstance(values, dict) else values.to_dict(), settings)
        return None

    def values_to_load_with(self) -> dict[str, Any]:
        return {**self._values, "dequantize": True} if self._is_unpacked() else self._values

    def packed_width(self) -> float | None:
        """Bytes for a weight of a linear layer, if the config says."""
        return self._bits / 8 if isinstance(self._bits, int) else None

    def findings(self) -> Iterator[Finding]:
        bits = f" to {self._bits} bits" if self._bits else ""
        about = f"{self._settings.model_name} is quantized{bits} with {self._method}"
        try:
            yield from self._findings(about)
        except Exception as error:  # A missing package or device, in each method's own words.
            reason = " ".join(str(error).split())[:400].rstrip(".")
            message = f"{about}, and cannot be loaded here: {reason}."
            fix = "Install what it needs, or give the model that it was made from."
            yield Finding("error", "quantized", message, fix, scope="host")

    def _findings(self, about: str) -> Iterator[Finding]:
        if self._quantizer is None:
            message = f"{about}, which transformers cannot load."
            yield Finding("error", "quantized", message, _ORIGINAL)
            return
        if self._is_unpacked():
            self._quantizer.quantization_config.dequantize = True
        elif obstacle := self._obstacle():
            yield Finding("error", "quantized", f"{about}, and {obstacle[0]}.", obstacle[1])
            return
        if self._settings.load_in_4bit and (self._method, self._bits) != ("bitsandbytes", 4):
            message = f"{about}, and --load-in-4bit cannot quantize it again."
            # transformers keeps bitsandbytes' 8 bits, and raises an error for any other method.
            severity: Any = "warning" if self._method == "bitsandbytes" else "error"
            yield Finding(severity, "quantized", message, "Drop --load-in-4bit.")
        device_map = {"": "cuda:0" if torch.cuda.is_available() else "cpu"}
        self._quantizer.validate_environment(device_map=device_map, weights_only=True)
        if getattr(self._quantizer.quantization_config, "dequantize", False):
            yield Finding("info", "quantized", f"{about}. It is dequantized for training.")

    @cached_property
    def _quantizer(self) -> Any:
        if not AutoHfQuantizer.supports_quant_method(self._values):
            return None
        return AutoHfQuantizer.from_config(deepcopy(self._values), pre_quantized=True)

    def _is_unpacked(self) -> bool:
        """Whether this run needs plain weights, and transformers can make them as it loads."""
        able = self._quantizer and hasattr(self._quantizer.quantization_config, "dequantize")
        return bool(able and self._obstacle())

    def _obstacle(self) -> tuple[str, str] | None:
        """What keeps this run from training on the quantized weights, and the fix."""
        s = self._settings
        if not self._quantizer.is_trainable:
            return "transformers cannot train through such weights", _ORIGINAL
        if self._quantizer.is_qat_trainable:  # Its weights are stored as floats.
            return None
        if not s.lora_r:
            fix = "Train an adapter, such as --lora-r 16, or give the model that it was made from."
            return "--lora-r 0 cannot train such weights", fix
        if s.fsdp:
            return "--fsdp cannot shard such weights", "Drop --fsdp."
        if s.use_dora and self._method in _WITHOUT_DORA:
            return "peft has no DoRA for such weights", "Drop --use-dora."
        return None
