FOLDER = "harness"
RECORDS = "profile_export.jsonl"
SUMMARY = "profile_export_aiperf.json"
