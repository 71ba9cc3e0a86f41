"""The code of the `gene` preset."""

from fsconv.fields.dna.pipeline import GeneFit, make_pipeline
from fsconv.fields.dna.reader import GeneReader
from fsconv.fields.dna.scanner import GeneScanner
from fsconv.fields.interfaces import Parts

PARTS = Parts(GeneReader, GeneFit, make_pipeline, GeneScanner)
