# Runs the README's commands. This image has not been built.
FROM python:3.11-bookworm

WORKDIR /oneiro
COPY . .
# What `make demo` and `make test` would otherwise install in every new container.
RUN make .venv/.developing
ENV PATH=/oneiro/.venv/bin:$PATH

CMD ["make", "demo", "test"]
