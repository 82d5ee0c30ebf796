"""Reports computed from the ledger and the stored albums. Nothing here runs on the request path.

records       database access for reports
model_lookup  prices and context window by model name
misses        detection and diagnosis of provider cache misses
diff          the first difference between two texts
explain       a session's cache misses, with cost and advice
overview      spending, sessions and latest calls
session_list  sessions with their totals and sub-agents
titles        an album's title, from the user's task
album         one album's calls and cache misses
prompt        an album's latest prompt, stubs and trims
caches        the background job that caches sums and titles
prompt_size   the segment sizes and trim thresholds of an album's prompt
metrics       Prometheus metrics
replay        cost simulation of a recorded session
transcripts/  parsers for agents' session logs
dashboard/    the dashboard's static files
"""
