"""The three wires of the scripted model server: what each service refuses, and how it answers."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field

MAX_IMAGE_BYTES = 5 * 1024 * 1024
IMAGE_STARTS = {"image/png": b"\x89PNG", "image/jpeg": b"\xff\xd8", "image/gif": b"GIF8", "image/webp": b"RIFF"}
NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
BINDS_THINKING = ("claude-sonnet-5-5", "claude-sonnet-5-6", "claude-opus-5-5", "claude-opus-5-6", "claude-fable-5-1")


class Refusal(Exception):
    pass


def require(condition, reason):
    if not condition:
        raise Refusal(reason)


def only(value, names):
    unknown = set(value) - set(names.split())
    require(not unknown, f"Unknown fields: {sorted(unknown)}")


def sign(model, thinking):
    return hashlib.sha256(f"{model}\n{thinking}".encode()).hexdigest()


def words(text):
    return re.findall(r"\s*\S+|\s+", text)


def halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


@dataclass
class Seen:
    """A request, in the same form whatever its wire."""

    wire: str
    body: dict
    headers: object
    system: str = ""
    tools: list = field(default_factory=list)
    """Their names."""
    messages: list = field(default_factory=list)
    """Each has a `role` (user, assistant or tool) and its text as `content`; a reply's calls are messages too."""
    images: int = 0
    size: int = 0
    """Of the body, in bytes."""
    thoughts: list = field(default_factory=list)
    """The text of each thinking block that was sent back."""
    _prefix: object = field(default_factory=hashlib.sha256)
    _signature: str = ""
    _deferred: dict = field(default_factory=dict)
    _open: list = field(default_factory=list)
    _ids: set = field(default_factory=set)

    @property
    def model(self):
        return self.body["model"]

    @property
    def prompts(self):
        return [message["content"] for message in self.messages if message["role"] == "user"]

    @property
    def results(self):
        return [message["content"] for message in self.messages if message["role"] == "tool"]

    @property
    def text(self):
        return "\n".join(message["content"] for message in self.messages)

    @property
    def tokens(self):
        return (len(self.system) + len(self.text) + len(json.dumps(self.body.get("tools", [])))) // 4

    def add_tool(self, name, schema):
        require(NAME.fullmatch(name) and name not in self.tools, f"Invalid or repeated tool name {name!r}")
        require(schema.get("type") == "object", f"The schema of {name} must have type object")
        require(not {"anyOf", "oneOf", "allOf"} & set(schema), f"The schema of {name} has a union at its root")
        check_arrays(schema, name)
        self.tools.append(name)

    def add_text(self, role, text):
        require(not self._open, f"Tool calls without results: {self._open}")
        require(text.strip(), f"A message of the {role} is blank")
        self.messages.append({"role": role, "content": text})

    def add_call(self, call_id, name, arguments):
        require(re.fullmatch(r"[a-zA-Z0-9_-]{1,40}", call_id), f"Invalid call id {call_id!r}")
        require(call_id not in self._ids, f"The call id {call_id} is used twice")
        require(NAME.fullmatch(name), f"Invalid name in a call: {name!r}")
        require(isinstance(arguments, dict), "A call's arguments must be a JSON object")
        require(not (self._open and self.messages[-1]["role"] == "tool"), f"Tool calls without results: {self._open}")
        self._ids.add(call_id)
        self._open.append(call_id)
        self.messages.append({"role": "assistant", "content": f"{name}({json.dumps(arguments)})", "call_id": call_id})

    def add_result(self, call_id, text):
        require(call_id in self._open, f"The result for {call_id} follows no such call")
        require(text.strip(), "A tool result is blank")
        self._open.remove(call_id)
        self.messages.append({"role": "tool", "content": text, "call_id": call_id})

    def add_image(self, media_type, data):
        require(len(data) <= MAX_IMAGE_BYTES, "The image exceeds 5 MB")
        require(base64.b64decode(data).startswith(IMAGE_STARTS[media_type]), "Could not process the image")
        self.images += 1

    def add_image_url(self, url):
        self.add_image(*re.fullmatch(r"data:(.+?);base64,(.*)", url).groups())


def check_arrays(schema, name):
    if isinstance(schema, dict):
        require(schema.get("type") != "array" or "items" in schema, f"An array in the schema of {name} lacks items")
        for child in [*schema.get("properties", {}).values(), schema.get("items"), *schema.get("anyOf", ())]:
            check_arrays(child, name)


class Wire:
    def read(self, data, headers):
        require(headers["Content-Type"] == "application/json", "The body must be JSON")
        body = json.loads(data)
        json.dumps(body, ensure_ascii=False).encode()  # Fails on half a surrogate pair.
        only(body, self.fields)
        require(body["model"] and body["stream"] is True, "A model and stream: true are required")
        seen = Seen(self.name, body, headers, size=len(data))
        self.check(seen, body)
        require(not seen._open, f"Tool calls without results: {seen._open}")
        require(seen.messages and seen.messages[0]["role"] == "user", "The first message must be the user's")
        require(seen.messages[-1]["role"] != "assistant", "The last message must not be the assistant's")
        return seen

    def error(self, answer):
        kind = "invalid_request_error" if answer.status < 429 else "api_error"
        return {"type": "error", "error": {"type": kind, "message": answer.text, "code": answer.code}}


class Chat(Wire):
    """A model named deepseek…, gemini… or gpt… has that service's rules on reasoning."""

    name = "chat"
    path = "/v1/chat/completions"
    fields = "model messages tools stream stream_options reasoning_effort max_completion_tokens prompt_cache_key"

    def too_long(self, tokens, window):
        return f"This model's maximum context length is {window} tokens. Your messages resulted in {tokens} tokens."

    def check(self, seen, body):
        require(body.get("tools") != [], "tools must not be empty")
        if seen.model.startswith("gpt-4"):
            require("reasoning_effort" not in body, "Unrecognized request argument supplied: reasoning_effort")
        if seen.model.endswith("-astra"):
            require("tools" not in body, "Function tools with reasoning_effort are not supported. Use /v1/responses.")
        for tool in body.get("tools", ()):
            only(tool["function"], "name description parameters strict")
            seen.add_tool(tool["function"]["name"], tool["function"]["parameters"])
        for message in body["messages"]:
            if message["role"] == "system":
                require(not seen.messages, "The system message must come first")
                seen.system = message["content"]
            elif message["role"] == "tool":
                only(message, "role content tool_call_id")
                seen.add_result(message["tool_call_id"], message["content"])
            elif message["role"] == "assistant":
                self.check_reply(seen, message)
            else:
                only(message, "role content")
                seen.add_text(message["role"], self.text_of(seen, message["content"]))

    def text_of(self, seen, content):
        if isinstance(content, str):
            return content
        for part in content:
            if part["type"] != "text":
                seen.add_image_url(part["image_url"]["url"])
        return "".join(part.get("text", "") for part in content) or "(image)"

    def check_reply(self, seen, message):
        is_deepseek, is_gemini = seen.model.startswith("deepseek"), seen.model.startswith("gemini")
        is_open = not (is_gemini or is_deepseek or "gpt" in seen.model)
        reasoning = "reasoning_content reasoning reasoning_details" if is_open else "reasoning_content" * is_deepseek
        only(message, f"role content tool_calls {reasoning}")
        require(not seen._open, f"Tool calls without results: {seen._open}")
        require(message.get("tool_calls") != [], "tool_calls must not be empty")
        if message["content"] is not None or "tool_calls" not in message:
            seen.add_text("assistant", message["content"] or "")
        for index, call in enumerate(message.get("tool_calls", ())):
            only(call, "id type function" + " extra_content" * is_gemini)
            require(not is_deepseek or "reasoning_content" in message, "reasoning_content must be passed back")
            if is_gemini and index == 0:
                signature = call.get("extra_content", {}).get("google", {}).get("thought_signature")
                require(
                    signature in (sign(seen.model, ""), "skip_thought_signature_validator"), "Bad thought_signature"
                )
            seen.add_call(call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))

    def events(self, answer, seen):
        head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": seen.model}

        def chunk(finish_reason=None, **delta):
            return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

        yield chunk(role="assistant", content="")
        yield from (chunk(reasoning_content=word) for word in words(answer.thinking))
        yield from (chunk(content=word) for word in words(answer.text))
        for index, (name, arguments) in enumerate(answer.calls):
            # The same ids in every turn, as some services have.
            call = {
                "index": index,
                "id": f"call_{index}",
                "type": "function",
                "function": {"name": name, "arguments": ""},
            }
            if seen.model.startswith("gemini") and index == 0:
                call["extra_content"] = {"google": {"thought_signature": sign(seen.model, "")}}
            yield chunk(tool_calls=[call])
            for half in halves(arguments):
                yield chunk(tool_calls=[{"index": index, "function": {"arguments": half}}])
        yield chunk("length" if answer.cut_off else "tool_calls" if answer.calls else "stop")
        if answer.usage and seen.body.get("stream_options", {}).get("include_usage"):
            usage = {
                "prompt_tokens": answer.prompt_tokens,
                "completion_tokens": answer.completion_tokens,
                "total_tokens": answer.prompt_tokens + answer.completion_tokens,
                "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
            }
            yield head | {"choices": [], "usage": usage}
        yield "[DONE]"


class Responses(Wire):
    name = "responses"
    path = "/v1/responses"
    fields = "model instructions input tools stream store include reasoning prompt_cache_key max_output_tokens"

    def too_long(self, tokens, window):
        return "Your input exceeds the context window of this model."

    def check(self, seen, body):
        require(len(body.get("prompt_cache_key", "")) <= 64, "prompt_cache_key is too long")
        if seen.model.startswith("gpt-4"):
            require(not body.get("include"), "Encrypted content is not supported")
            require("reasoning" not in body, "Unsupported parameter: 'reasoning.effort' is not supported.")
        seen.system = body.get("instructions") or ""
        for tool in body.get("tools", ()):
            only(tool, "type name description parameters strict")
            seen.add_tool(tool["name"], tool["parameters"])
        for item, following in zip(body["input"], [*body["input"][1:], {}], strict=True):
            kind = item.get("type", "message")
            if kind == "reasoning":
                only(item, "type id summary encrypted_content")
                thinking = "".join(part["text"] for part in item["summary"])
                require(item["encrypted_content"] == sign(seen.model, thinking), "The encrypted content is not valid")
                require(following.get("id"), "A reasoning item came without its required following item")
            elif kind == "additional_tools":
                only(item, "type role tools")
                require(item["role"] == "developer", "Only the developer adds tools")
                for tool in item["tools"]:
                    seen.add_tool(tool["name"], tool["parameters"])
                    seen._deferred[tool["name"]] = tool
            elif kind == "function_call":
                only(item, "type id call_id name namespace arguments status")
                namespace = item["name"] if item["name"] in seen._deferred else None
                require(item.get("namespace") == namespace, f"Missing namespace for function_call {item['name']!r}")
                seen.add_call(item["call_id"], item["name"], json.loads(item["arguments"]))
            elif kind == "function_call_output":
                only(item, "type call_id output")
                seen.add_result(item["call_id"], self.text_of(seen, item["output"], "input_text"))
            else:
                only(item, "type id role content status phase")
                text_type = "output_text" if item["role"] == "assistant" else "input_text"
                seen.add_text(item["role"], self.text_of(seen, item["content"], text_type))

    def text_of(self, seen, content, text_type):
        if isinstance(content, str):
            return content
        for part in content:
            require(part["type"] in (text_type, "input_image"), f"Invalid part: {part['type']}")
            if part["type"] == "input_image":
                seen.add_image_url(part["image_url"])
        return "".join(part.get("text", "") for part in content) or "(image)"

    def events(self, answer, seen):
        yield {"type": "response.created", "response": {"id": "resp_1", "output": [], "usage": None}}
        output = []
        if answer.thinking:
            yield from ({"type": "response.reasoning_summary_text.delta", "delta": w} for w in words(answer.thinking))
            output.append(
                {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": answer.thinking}]}
            )
            if seen.body.get("include"):
                output[0]["encrypted_content"] = sign(seen.model, answer.thinking)
        if answer.text:
            yield from ({"type": "response.output_text.delta", "delta": word} for word in words(answer.text))
            content = [{"type": "output_text", "text": answer.text, "annotations": []}]
            output.append(
                {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": content}
            )
        for index, (name, arguments) in enumerate(answer.calls):
            yield from ({"type": "response.function_call_arguments.delta", "delta": h} for h in halves(arguments))
            ids = {"id": f"fc_{index}", "call_id": f"call_{index}"}
            output.append({"type": "function_call", **ids, "name": name, "arguments": arguments})
        yield from ({"type": "response.output_item.done", "item": item} for item in output)
        usage = {
            "input_tokens": answer.prompt_tokens,
            "output_tokens": answer.completion_tokens,
            "input_tokens_details": {"cached_tokens": answer.cached_tokens},
        }
        response = {"output": output, "usage": usage if answer.usage else None}
        if answer.cut_off:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield {"type": "response.incomplete" if answer.cut_off else "response.completed", "response": response}


class Messages(Wire):
    name = "messages"
    path = "/v1/messages"
    fields = "model max_tokens messages system tools stream thinking output_config"

    def too_long(self, tokens, window):
        return f"prompt is too long: {tokens} tokens > {window} maximum"

    def check(self, seen, body):
        require(seen.headers["anthropic-version"], "anthropic-version is required")
        require(seen.headers["x-api-key"] or seen.headers["authorization"], "A key is required")
        require(body["max_tokens"] > body.get("thinking", {}).get("budget_tokens", 0), "max_tokens is too small")
        blocks = [*body.get("system", ()), *(block for message in body["messages"] for block in message["content"])]
        require(sum("cache_control" in block for block in blocks) <= 4, "At most 4 blocks may have cache_control")
        seen.system = "".join(block["text"] for block in body.get("system", ()))
        for tool in body.get("tools", ()):
            only(tool, "name description input_schema cache_control defer_loading")
            if tool.get("defer_loading"):
                seen._deferred[tool["name"]] = tool
            else:
                self.add_tool(seen, tool)
            for key in tool["input_schema"].get("properties", ()):
                require(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", key), "Property keys should match pattern")
        require(seen.tools or not seen._deferred, "At least one tool must have defer_loading=false")
        self.bind(seen, seen.system)
        opening = None
        for message in body["messages"]:
            only(message, "role content")
            require(message["content"], "A message is empty")
            require(message["content"][-1]["type"] != "thinking", "A message must not end in thinking")
            for block in message["content"]:
                self.check_block(seen, message["role"], block)
                if block["type"] != "thinking":
                    self.bind(seen, [message["role"], block | {"cache_control": None}])
            first = message["content"][0]["type"]
            if message["role"] == "assistant":
                opening = opening or first
            else:
                require(not seen._open, f"tool_use without a tool_result in the next message: {seen._open}")
                opening = opening if first == "tool_result" else None
        if body.get("thinking", {}).get("type") == "enabled":
            require(opening in (None, "thinking"), "With thinking enabled, the turn must start with a thinking block")

    def add_tool(self, seen, tool):
        seen.add_tool(tool["name"], tool["input_schema"])
        self.bind(seen, tool)

    def bind(self, seen, part):
        seen._prefix.update(json.dumps(part).encode())

    def signature(self, seen, thinking):
        """Some models bind thinking to all that is before it, and to the thinking before it unless that is all gone."""
        if seen.model not in BINDS_THINKING:
            return sign(seen.model, thinking)
        return f"{sign(seen.model, seen._prefix.hexdigest() + thinking)}.{seen._signature[:16]}"

    def check_block(self, seen, role, block):
        if block["type"] == "thinking":
            only(block, "type thinking signature")
            expected = self.signature(seen, block["thinking"])
            require(
                block["signature"] == expected or (not seen.thoughts and block["signature"].startswith(expected)),
                "Invalid `signature` in `thinking` block. The block is bound to a different conversation.",
            )
            seen._signature = block["signature"]
            seen.thoughts.append(block["thinking"])
        elif block["type"] == "tool_use":
            only(block, "type id name input cache_control")
            seen.add_call(block["id"], block["name"], block["input"])
        elif block["type"] == "tool_result":
            only(block, "type tool_use_id content is_error cache_control")
            for image in (part for part in block["content"] if part["type"] == "image"):
                self.check_block(seen, role, image)
            names = [part["tool_name"] for part in block["content"] if part["type"] == "tool_reference"]
            require(len(names) in (0, len(block["content"])), "Tool definitions cannot be mixed with other content")
            for name in names:
                require(name in seen._deferred, f"Tool reference {name!r} not found in available tools")
                if name not in seen.tools:
                    self.add_tool(seen, seen._deferred[name])
            text = "".join(part.get("text", "") for part in block["content"])
            seen.add_result(block["tool_use_id"], text or " ".join(names))
        elif block["type"] == "image":
            seen.add_image(block["source"]["media_type"], block["source"]["data"])
        else:
            only(block, "type text cache_control")
            seen.add_text(role, block["text"])

    def events(self, answer, seen):
        usage = {
            "input_tokens": answer.prompt_tokens - answer.cached_tokens,
            "cache_read_input_tokens": answer.cached_tokens,
            "output_tokens": 1,
        }
        yield {"type": "message_start", "message": {"role": "assistant", "usage": usage if answer.usage else None}}
        yield {"type": "ping"}
        blocks = []
        if answer.thinking:
            deltas = [{"type": "thinking_delta", "thinking": word} for word in words(answer.thinking)]
            deltas.append({"type": "signature_delta", "signature": self.signature(seen, answer.thinking)})
            blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
        if answer.text:
            blocks.append(
                ({"type": "text", "text": ""}, [{"type": "text_delta", "text": w} for w in words(answer.text)])
            )
        for index, (name, arguments) in enumerate(answer.calls):
            deltas = [{"type": "input_json_delta", "partial_json": half} for half in halves(arguments)]
            blocks.append(({"type": "tool_use", "id": f"toolu_{index}", "name": name, "input": {}}, deltas))
        for index, (block, deltas) in enumerate(blocks):
            yield {"type": "content_block_start", "index": index, "content_block": block}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        reason = "max_tokens" if answer.cut_off else "tool_use" if answer.calls else "end_turn"
        usage = {"output_tokens": answer.completion_tokens} if answer.usage else None
        yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
        yield {"type": "message_stop"}


WIRES = {wire.name: wire for wire in (Chat(), Responses(), Messages())}
