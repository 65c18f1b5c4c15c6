# Copy to .github/workflows/seatrial.yml in the repository that holds your model's suite.
#
# The baseline is a committed file, last-release/results.json, so it cannot be evicted and changes only by a commit.
# Without it the job fails. Make the first one, and commit it:
#
#   seatrial check seatrial.toml --first-release --out last-release && git add last-release/results.json
#
# At each release, replace it with the results.json of the passing run. After adding or removing a check, or changing
# its items, make that run with --baseline last-release --acknowledge ID.
name: Release checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  seatrial:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"

      # Name seatrial there by its repository, as in: seatrial[llm] @ git+https://HOST/OWNER/seatrial@COMMIT
      - run: pip install -r requirements.txt

      - name: Check
        run: seatrial check seatrial.toml --baseline last-release --out seatrial-report

      - name: Show the summary
        if: ${{ !cancelled() && hashFiles('seatrial-report/summary.md') }}
        run: cat seatrial-report/summary.md >> "$GITHUB_STEP_SUMMARY"

      # Only these four. seatrial-report/checks/ and .seatrial-cache/ hold raw rows, prompts and replies.
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: seatrial-report
          path: |
            seatrial-report/report.html
            seatrial-report/summary.md
            seatrial-report/junit.xml
            seatrial-report/results.json
