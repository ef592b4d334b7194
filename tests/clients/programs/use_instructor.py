import instructor
from scenario import MESSAGES, URL, Trip, report

server = {"base_url": f"{URL}/v1", "api_key": "none"}
client = instructor.from_provider("openai/story", **server)
by_schema = instructor.from_provider("openai/story", mode=instructor.Mode.JSON_SCHEMA, **server)
*_, last = client.create_partial(messages=MESSAGES, response_model=Trip)
report(
    extracted=client.create(messages=MESSAGES, response_model=Trip).model_dump(),
    streamed=last.model_dump(),
    structured=by_schema.create(messages=MESSAGES, response_model=Trip).model_dump(),
)
