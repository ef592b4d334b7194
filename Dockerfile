FROM python:3.13-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
COPY . /source
RUN python -m venv /opt/treadle && /opt/treadle/bin/pip install --no-cache-dir /source

FROM python:3.13-slim
COPY --from=build /opt/treadle /opt/treadle
RUN useradd --uid 1000 --create-home treadle && install -d -o treadle -g treadle /cache
USER 1000
# Downloads and quantised copies go to /cache. Nothing else needs to be writable.
ENV PATH=/opt/treadle/bin:$PATH HF_HOME=/cache/huggingface TREADLE_CACHE=/cache/treadle
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["treadle"]
# Without TREADLE_API_KEY, a name other than localhost needs TREADLE_ALLOW_HOST. Addresses work.
CMD ["serve", "--host", "0.0.0.0"]
