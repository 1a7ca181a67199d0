# Copy to .github/workflows/. Gates the model that a pull request brings against the one on its base branch.
name: Gate the model

on:
  pull_request:
    paths: ["model/**"]

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          path: candidate
          lfs: true
          persist-credentials: false
      # The anchors and the requirements come from here, so that a change to them does not judge itself.
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: current
          lfs: true
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: pip install --requirement current/requirements.txt
      - name: Gate
        run: caba gate current/model candidate/model --anchors current/anchors.* --min-step 1 --out decision
      - name: Report
        if: ${{ !cancelled() && hashFiles('decision/receipt.json') != '' }}
        run: |
          caba report decision --markdown >> "$GITHUB_STEP_SUMMARY"
          caba report decision --out reports/junit.xml
          caba report decision --out reports/report.html
          cp decision/receipt.json reports/
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() && hashFiles('reports/*') != '' }}
        with:
          name: decision
          path: reports
