"""Pure functions that compute the prompt to send, from API-independent entries.

    entry, conversation   the data model: client messages, sent messages and prompts
    context               the settings and model properties that shaping depends on
    identity, clients     a request's session, credential and lane; patterns of known agent clients
    album, album_state    the tree of client messages with every prompt sent for them; its JSON summary
    draft                 the sent prompt that a request continues, extended with the new entries
    overlap               shares the entries that a sliding window repeats at other indexes
    prefix                keeps the preamble stable when only a timestamp or message id changes
    compaction, coverage  detect a client's summary, and find the branch and the turns that it replaces
    resuming              continues an album after a summary, with `merging` (the earlier turns) or with a `recap`
    repair                pairs every tool call with exactly one result
    trimming              decides when to trim and what to replace with stubs or condensed messages
    calibration, sizes    token ratio and window estimates; prompt and cached prefix sizes
    plan                  runs these stages in order

No function here does I/O, reads a clock or mutates an album. The output is a list of steps for the caller to commit.
"""
