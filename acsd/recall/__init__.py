"""Pure functions for recalling and searching stored text.

excerpt     selects lines of an original
redaction   redacts secrets before text is indexed
passages    splits a message into indexed passages, and extracts the snippet for a match
query       converts search text to FTS5 expressions
reminder    selects and formats what automatic recall adds to a turn
"""
