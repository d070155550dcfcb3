"""The page is a tree of elements and never a string, so no name from a model can become markup."""

from xml.etree.ElementTree import Element

from planish.cli.terminal import printable


def tag(name: str, /, *children: Element | str | None, **attributes: object) -> Element:
    """Make an element. `cls` stands for class, and an underscore in an attribute's name for a hyphen."""
    names = {key: "class" if key == "cls" else key.replace("_", "-") for key in attributes}
    element = Element(name, {names[key]: printable(str(value)) for key, value in attributes.items() if value != ""})
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        elif child:
            element.text = (element.text or "") + printable(child)
    return element
