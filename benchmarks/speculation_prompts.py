"""The prompts of benchmarks/speculation.py. A model wrote them, and nothing is tuned on them."""


def _code(task, language, code):
    return f"{task} Reply with the code only.\n\n```{language}\n{code}\n```"


def _text(task, text):
    return f"{task} Reply with the whole text only.\n\n{text}"


EDITS = [
    _code(
        "Rename the variable `acc` to `total`.",
        "python",
        "def order_value(lines, tax_rate):\n    acc = 0\n    for line in lines:\n"
        "        if line.cancelled:\n            continue\n"
        "        acc += line.price * line.quantity\n    return round(acc * (1 + tax_rate), 2)",
    ),
    _code(
        "Replace `var` with `const` or `let`.",
        "javascript",
        "function longestWord(sentence) {\n  var words = sentence.split(' ');\n  var best = '';\n"
        "  for (var word of words) {\n    if (word.length > best.length) best = word;\n  }\n"
        "  return best;\n}",
    ),
    _code(
        "Change the year in this query to 2024.",
        "sql",
        "SELECT c.name, SUM(o.amount) AS spent\nFROM customers c\n"
        "JOIN orders o ON o.customer_id = c.id\nWHERE o.year = 2021 AND o.status = 'paid'\n"
        "GROUP BY c.name\nORDER BY spent DESC;",
    ),
    _code(
        "Fix the off-by-one error.",
        "c",
        "int count_negative(const int *values, int length) {\n    int count = 0;\n"
        "    for (int i = 0; i <= length; i++) {\n        if (values[i] < 0) {\n"
        "            count++;\n        }\n    }\n    return count;\n}",
    ),
    _code(
        "Set the number of replicas to 5.",
        "yaml",
        "service:\n  name: billing\n  image: billing:latest\n  replicas: 2\n  restart: always\n"
        "  environment:\n    LOG_LEVEL: warning\n    REGION: eu-west\n  volumes:\n"
        "    - data:/var/lib/billing",
    ),
    _code(
        "Add type hints.",
        "python",
        "def read_settings(path):\n    settings = {}\n    with open(path) as file:\n"
        "        for line in file:\n            key, value = line.strip().split('=')\n"
        "            settings[key] = value\n    return settings",
    ),
    _text(
        "Correct the spelling mistakes.",
        "The libary will be closed on Monday while the heating is repared. Books that are due that "
        "day can be returned on Tuesday without a fine. The reading room on the second floor will "
        "stay closed untill the end of the week, and we apologise for the trouble.",
    ),
    _text(
        "Change the name Daniel to Oliver.",
        "Daniel joined the workshop in spring and soon took over the repair of old clocks. "
        "Customers liked him because he explained every fault in plain words. When the owner "
        "retired, nobody was surprised that Daniel kept the shop open under its old name.",
    ),
    _text(
        "Move the meeting in this email from Thursday to Friday.",
        "Dear Ms Okafor,\n\nThank you for sending the revised drawings. I would like to go through "
        "them with you on Thursday afternoon at our office. Please bring the cost estimate for the "
        "roof, and let me know if Thursday does not suit you.\n\nKind regards,\nTom",
    ),
    _text(
        "Put this paragraph into the past tense.",
        "The ferry leaves the harbour at dawn and follows the coast to the north. Most passengers "
        "stay inside with their coffee, but a few children stand on the deck and count the seals "
        "on the rocks. By noon the island appears on the horizon.",
    ),
]


def _record(**fields):
    """The schema of an object that has exactly these fields. A string names a type."""
    properties = {k: {"type": v} if isinstance(v, str) else v for k, v in fields.items()}
    rules = {"required": list(fields), "additionalProperties": False}
    return {"type": "object", "properties": properties, **rules}


def _list(items):
    return {"type": "array", "items": {"type": items} if isinstance(items, str) else items}


EXTRACTIONS = [
    (
        "Invoice INV-2291 from Harbour Office Supplies is for 418 euros, and is due on 12 March.",
        _record(invoice_number="string", supplier="string", amount="number", due_date="string"),
    ),
    (
        "Reach Priya Raman, head of procurement at Northwind Textiles, at priya@example.com.",
        _record(full_name="string", job_title="string", company="string", email="string"),
    ),
    (
        "Flight LH 452 leaves Munich for Los Angeles from gate H38, and is delayed.",
        _record(
            flight_number="string",
            origin="string",
            destination="string",
            gate="string",
            status={"enum": ["on time", "delayed", "cancelled"]},
        ),
    ),
    (
        "Lentil soup serves four. You need red lentils, two carrots, an onion and ground cumin.",
        _record(dish="string", servings="integer", ingredients=_list("string")),
    ),
    (
        "The Left Hand of Darkness, a science fiction novel by Ursula K. Le Guin, is from 1969.",
        _record(title="string", author="string", genre="string", publication_year="integer"),
    ),
    (
        "I ordered three desk lamps, one standing desk and two monitor arms.",
        _record(items=_list(_record(product="string", quantity="integer"))),
    ),
    (
        "Since the update the export button does nothing in Firefox. It is urgent. - Jonas Berg",
        _record(
            reported_by="string",
            summary="string",
            browser="string",
            priority={"enum": ["low", "normal", "urgent"]},
        ),
    ),
    (
        "To let: a furnished flat with two bedrooms at 14 Canal Street, Leeds, 950 pounds a month.",
        _record(
            address=_record(street="string", city="string"),
            bedrooms="integer",
            monthly_rent="number",
            is_furnished="boolean",
        ),
    ),
    (
        "The quarterly budget review is on Tuesday in the Orchard Room, with Ana, Malik and Chen.",
        _record(event_name="string", day="string", location="string", attendees=_list("string")),
    ),
    (
        "Take amoxicillin, 500 mg, three times a day for seven days, for the ear infection.",
        _record(medication="string", dose="string", frequency="string", condition="string"),
    ),
]

PROSE = [
    "Write a story about a lighthouse keeper who finds a letter.",
    "Explain how vaccines train the immune system.",
    "Why did the Roman Republic fall?",
    "Write an email that asks my landlord to repair the boiler.",
    "What should I think about before adopting a dog?",
    "Describe a market in Marrakesh at sunset.",
    "Explain compound interest to a teenager.",
    "Argue that cities should plant more trees.",
    "How does a database index make queries faster?",
    "Write a toast for my sister's wedding.",
    "What causes the seasons?",
    "Review a small Italian restaurant.",
    "How do I prepare for my first long run?",
    "Compare jazz with classical music.",
    "Write a diary entry of an astronaut on the Moon.",
    "Why does bread rise?",
]
