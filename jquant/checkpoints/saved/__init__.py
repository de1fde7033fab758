"""jquant's own format, which docs/format.md defines. Every later release must open what this one writes."""
