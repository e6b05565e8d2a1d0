"""What names mean at one place in a model."""

from __future__ import annotations

from collections import ChainMap
from dataclasses import dataclass, field

from ggml_py.errors import InvalidModel
from ggml_py.onnx.loading.protos import pb

# Each with the scope that it was written in, which differs from its node's if it was passed to a function.
Attributes = dict[str, tuple[pb.AttributeProto, "NameScope"]]


@dataclass
class NameScope:
    opsets: dict[str, int]
    names: ChainMap[str, int | None] = field(default_factory=ChainMap)
    arguments: Attributes = field(default_factory=dict)  # of the function that is being expanded
    caller: str = ""  # the outermost call, as the end of each label
    depth: int = 0

    def define(self, name: str, value: int) -> int:
        own = self.names.maps[0]
        if name in own:
            raise InvalidModel(f"{name!r} is defined twice{self.caller}")
        own[name] = value
        return value

    def find(self, name: str, reader: str) -> int | None:
        if not name:
            return None
        for names in self.names.maps:
            if name in names:
                return names[name]
        raise InvalidModel(f"{reader} reads {name!r}, which nothing defines")

    def attributes_of(self, node: pb.NodeProto) -> Attributes:
        """Without those that refer to an attribute which the function's caller left out."""
        return {
            each.name: self.arguments[each.ref_attr_name] if each.ref_attr_name else (each, self)
            for each in node.attribute
            if not each.ref_attr_name or each.ref_attr_name in self.arguments
        }
