-- Quarto gives a Markdown image no `alt`, and in the README leaves a figure's where GitHub does not look.
function Image(image)
  local text = image.attributes["fig-alt"] or pandoc.utils.stringify(image.caption)
  image.attributes["fig-alt"] = nil
  image.attributes[quarto.doc.is_format("markdown") and "alt" or "fig-alt"] = text
  return image
end
