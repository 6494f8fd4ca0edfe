-- README.md lies one folder above the notebook that it is made from.
function Link(link)
  if quarto.doc.is_format("markdown") and link.target:match("^[%w_/]+%.ipynb") then
    link.target = "nbs/" .. link.target
  end
  return link
end

-- GitHub reads an image's `alt`, and Quarto would leave it in an attribute of its own.
function Image(image)
  if quarto.doc.is_format("markdown") and image.attributes["fig-alt"] then
    image.attributes["alt"], image.attributes["fig-alt"] = image.attributes["fig-alt"], nil
  end
  return image
end
