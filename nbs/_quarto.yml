# nbdev.yml is left out: nbdev rewrites it with the site's address, and the project has none.
metadata-files: [sidebar.yml]

project:
  type: website
  output-dir: _docs
  resources: [search.js]
  post-render: python -m search_index # in tools/

website:
  title: stablemil
  page-navigation: true
  bread-crumbs: false
  search: { show-item-context: root }
  navbar:
    background: primary
    search: true
    left:
      - { text: Install, href: guide/00_installation.ipynb }
      - { text: Tutorials, href: tutorials/01_first_steps.ipynb }
      - { text: Guide, href: guide/05_evidence.ipynb }
      - { text: Results, href: experiments/21_cohort_results.ipynb }
      - { text: Reference, href: api.ipynb }

filters: [readme_links.lua, maths.lua, alt_text.lua]

format:
  html:
    theme: [cosmo, styles.scss]
    toc: true
    lightbox: true # a click enlarges a figure
    html-math-method: mathml # needs no script or font from the web
    html-table-processing: none
    include-after-body:
      - text: <script src="/search.js"></script>
    grid: { sidebar-width: 250px, body-width: 860px, margin-width: 190px, gutter-width: 1rem }
