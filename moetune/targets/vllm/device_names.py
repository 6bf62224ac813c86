"""vLLM asks the driver's management library for a GPU's name, and gets another than torch does."""

import re

from moetune.spec.devices import whole_card

# On ROCm vLLM has a name for each PCI id, which several products and their virtual functions share.
_AMD_NAMES = {
    r"MI300A": "AMD_Instinct_MI300A",
    r"MI300X_HF(_VF)?": "AMD_Instinct_MI300X_HF",
    r"MI300X(_VF|_OAM)?": "AMD_Instinct_MI300X",
    r"MI308X(_OAM)?": "AMD_Instinct_MI308X",
    r"MI325(X|X_VF|X?_OAM)": "AMD_Instinct_MI325X",
    r"RX_?7900(_?XTX?|_?GRE|M)": "AMD_Radeon_RX7900XTX",
    r"8[89]0M": "AMD_Radeon_890M",
    r"80[456]0S": "AMD_Radeon_8060S",
    r"RX_?9070(_?XT|_?GRE)?": "AMD_Radeon_RX9070XT",
    r"(AI_PRO_)?R9700": "AMD_Radeon_R9700",
}


def spell_device(name: str) -> str:
    word = re.sub(r"[\s/]+", "_", whole_card(name))
    for product, spelling in _AMD_NAMES.items():
        pattern = rf"(AMD_)?(Instinct|Radeon)(\(TM\))?_{product}(_Graphics)?"
        if re.fullmatch(pattern, word, re.IGNORECASE):
            return spelling
    return "NVIDIA_H200" if "H200" in word.split("_") else word
