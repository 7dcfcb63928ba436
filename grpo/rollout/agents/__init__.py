"""Train a user's own agent, which calls the policy through an OpenAI-compatible endpoint.

    the agent's thread       the server's thread              the trainer's thread
    POST /chat/completions   server.py reads a `ModelCall`    conversation.py makes it a `Request`, which is sampled
    gets the response        and writes the `Answer`          with those of all other episodes

agent.py plays one rollout. chat_completions.py and responses.py hold the forms of OpenAI's two APIs.
"""
