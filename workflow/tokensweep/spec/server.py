"""A recipe's `server`."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from tokensweep.spec.fields import Environment, Positive, Settings, Strict, Text, Whole, refuse_secrets


class ServerSpec(Strict):
    engine: Literal["vllm", "sglang", "trtllm", "llamacpp", "command", "endpoint"] = Field(
        description="What serves the model."
    )
    image: Text | None = Field(None, description="Without one, the engine runs on the host.")
    gpus: Whole | None = Field(None, description="GPUs that the server uses.")
    env: Environment = Field({}, description="The server's environment.")
    args: Settings = Field({}, description="The engine's own flags. A mapping becomes JSON.")
    command: list[Text] | None = Field(None, description="For `command`: the program and its arguments.")
    url: Text | None = Field(None, description="For `endpoint`: the running server.")
    served_name: Text | None = Field(None, description="The model's name in requests. Default: its id.")
    api_key_env: Text = Field("OPENAI_API_KEY", description="The variable that holds the server's API key.")
    headers: Annotated[dict[str, Text], AfterValidator(refuse_secrets)] = Field(
        {}, description="More HTTP headers for every request."
    )
    secrets: list[Text] = Field([], description="Variables that a container takes from the environment.")
    boot_timeout: Positive = Field(3600, description="Seconds that a boot may take.")
    stall_timeout: Positive = Field(900, description="Seconds that a boot may go without progress.")
