project:
  output-dir: _docs

website:
  title: "stablemil"
  site-url: "/"
  description: "Multi-instance learning that finds the instances which cause the label"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
