# Copy to .github/workflows/seatrial.yml in the repository that holds your model's suite.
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

      # The results of unchanged checks, and main's last passing run as the baseline.
      - uses: actions/cache/restore@v4
        with:
          path: |
            .seatrial-cache
            last-release
          key: seatrial-${{ github.sha }}
          restore-keys: seatrial-

      - name: Check
        shell: bash
        run: |
          if [ -d last-release ]; then set -- --baseline last-release; fi
          seatrial check seatrial.toml --out seatrial-report "$@"

      - name: Show the summary
        if: ${{ !cancelled() && hashFiles('seatrial-report/summary.md') }}
        run: cat seatrial-report/summary.md >> "$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: seatrial-report
          path: seatrial-report/*.*

      - name: Make this run the baseline
        if: github.event_name == 'push'
        run: mkdir -p last-release && cp seatrial-report/results.json last-release/
      - uses: actions/cache/save@v4
        if: github.event_name == 'push'
        with:
          path: |
            .seatrial-cache
            last-release
          key: seatrial-${{ github.sha }}
