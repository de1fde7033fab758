"""Tasks that write text: continuing, answering, translating and summarizing."""
