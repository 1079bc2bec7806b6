// Prints an IPv4 address of each name, or "-".
const dns = require("dns").promises;
const lookups = process.argv.slice(2).map((name) => dns.resolve4(name).then((found) => found[0], () => "-"));
Promise.all(lookups).then((found) => console.log(found.join("\n")));
