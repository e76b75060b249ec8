const copy = document.getElementById("copy");
copy.addEventListener("click", async () => {
  const mail = document.getElementById("mail");
  try {
    await navigator.clipboard.writeText(mail.textContent);
    copy.textContent = "Copied";
  } catch {
    mail.parentElement.open = true;
    getSelection().selectAllChildren(mail);
    mail.scrollIntoView();
    copy.textContent = document.execCommand("copy") ? "Copied" : "Selected: press Ctrl-C";
  }
});

for (const button of document.querySelectorAll("button.save")) {
  button.addEventListener("click", () => {
    const svg = new XMLSerializer().serializeToString(button.closest("figure").querySelector("svg"));
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([svg], { type: "image/svg+xml" }));
    link.download = button.previousSibling.textContent.trim().toLowerCase().replace(/\W+/g, "-") + ".svg";
    link.click();
  });
}

for (const link of document.querySelectorAll("nav a")) {
  link.addEventListener("click", () => { document.getElementById(link.hash.slice(1)).open = true; });
}
