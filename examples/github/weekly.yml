# Copy to .github/workflows/. Trains an update each week, and ships it if both keys pass.
# The repository holds caba.toml, and ./train and ./deploy are yours. ./train writes the folder candidate/,
# and fresh labelled examples as examples.csv or examples.jsonl.
name: Update the model

on:
  schedule:
    - cron: "0 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency: model-update

jobs:
  update:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: pip install --requirement requirements.txt
      # Only caba's steps get the secrets.
      - name: Fetch the serving model
        env: &store
          CABA_DATABASE: ${{ secrets.CABA_DATABASE }}
          CABA_ARTIFACTS: ${{ secrets.CABA_ARTIFACTS }}
          CABA_SIGNING_KEY: ${{ secrets.CABA_SIGNING_KEY }}
          CABA_ACTOR: ${{ github.actor }}
        run: |
          caba verify
          caba export serving
      - name: Train
        run: ./train serving
      - name: Decide
        env: *store
        run: |
          status=0
          caba propose candidate --utility examples.* --blind --json > decision.json || status=$?
          # After an error there is no new decision, and a report would show last week's.
          if entry=$(jq --exit-status .entry decision.json); then
            caba report "$entry" --blind --markdown >> "$GITHUB_STEP_SUMMARY"
            caba report "$entry" --blind --out reports/junit.xml
            caba report "$entry" --blind --out reports/report.html
          fi
          if ((status == 0)); then caba export serving; fi
          exit "$status"
      - name: Deploy
        run: ./deploy serving
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() && hashFiles('reports/*') != '' }}
        with:
          name: decision
          path: reports
