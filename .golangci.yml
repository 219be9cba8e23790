version: "2"
run:
  build-tags: [clients, long]
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - durationcheck
    - errorlint
    - gocritic
    - misspell
    - nilerr
    - nolintlint
    - revive
    - testifylint
    - unconvert
    - unparam
    - usestdlibvars
    - wastedassign
  exclusions:
    presets: [std-error-handling]
    rules:
      # These errors are replies, and some must have Redis's exact words.
      - path: ^commands/
        text: error-strings|ST1005
formatters:
  enable: [gofmt]
