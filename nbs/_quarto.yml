# nbdev.yml is left out: nbdev rewrites it with the site's address, and the project has none.
metadata-files: [sidebar.yml]

project:
  type: website
  output-dir: _docs

website:
  title: stablemil
  page-navigation: true
  bread-crumbs: false
  navbar:
    background: primary
    search: true
    left:
      - { text: Tutorials, href: tutorials/01_first_steps.ipynb }
      - { text: Methods, href: guide/01_choosing.ipynb }
      - { text: Results, href: experiments/99_reproduce.ipynb }
      - { text: Reference, href: api.ipynb }

filters: [readme_links.lua, maths.lua]

format:
  html:
    theme: [cosmo, styles.scss]
    toc: true
    html-math-method: mathml # needs no script or font from the web
    html-table-processing: none
    grid: { sidebar-width: 280px, body-width: 900px, margin-width: 220px }
