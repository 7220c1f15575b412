"""`serve`."""

from preftune.config.serving import API_KEY, ServeOptions, api_key
from preftune.console import say
from preftune.errors import PreftuneError
from preftune.web.listening import is_local, listen, serve, url_of


def main(options: ServeOptions) -> None:
    with listen(options.host, options.port, "serve") as listener:
        from preftune.evaluation.loaded import LoadedScorer, spec_to_load
        from preftune.web.reward_server import make_app

        spec = spec_to_load(options)
        if spec.role == "policy":
            raise PreftuneError(
                f"{spec.info.name} is a policy, and serve is for reward models and judges.",
                "Serve it with vLLM, or see `preftune export --to ollama`.",
            )
        key, host = api_key(), listener.getsockname()[0]
        app = make_app(LoadedScorer(spec, options), options, key)
        if not key and not is_local(listener):
            say("warning", f"anyone who can reach {host} can use the model.\nSet {API_KEY} to require a key.")
        serve(app, listener, lambda: say("serving", f"{spec.info.name} at {url_of(listener)}"))
