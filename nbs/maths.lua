-- Browsers misplace the combining accents in Pandoc's MathML, and set no space beside "log".
local mends = {
  ["\u{303}</mo>"] = "\u{2DC}</mo>",
  ["\u{302}</mo>"] = "\u{2C6}</mo>",
  ['(<mi mathvariant="normal">%a+</mi><mo>&#8289;</mo>)'] =
    '<mspace width="0.12em"></mspace>%1<mspace width="0.12em"></mspace>',
}

function Math(math)
  if not quarto.doc.is_format("html") then
    return nil
  end
  local page = pandoc.Pandoc({ pandoc.Plain({ math }) })
  local html = pandoc.write(page, "html", { html_math_method = "mathml", wrap_text = "none" })
  for fault, mend in pairs(mends) do
    html = html:gsub(fault, mend)
  end
  return pandoc.RawInline("html", html)
end
