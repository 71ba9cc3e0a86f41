"""Networks pickled by release 0.2.0 name this module and class for their hidden dense layers."""

from torch import nn

LargeLinear = nn.Linear
