"""The networks of the two papers, and their twins on stock layers."""

from typing import TYPE_CHECKING

from fsconv.lazy import lazy_exports

if TYPE_CHECKING:
    from fsconv.models import masked as masked
    from fsconv.models import shaped as shaped
    from fsconv.models import wide as wide
    from fsconv.models.masked import masked_twin as masked_twin
    from fsconv.models.shaped import birdsong_net as birdsong_net
    from fsconv.models.shaped import gene_net as gene_net
    from fsconv.models.shaped import wingbeat_net as wingbeat_net
    from fsconv.models.wide import wide_net as wide_net
else:
    __getattr__, __dir__, __all__ = lazy_exports(
        __name__,
        {
            "masked": ["masked_twin"],
            "shaped": ["birdsong_net", "gene_net", "wingbeat_net"],
            "wide": ["wide_net"],
        },
    )
