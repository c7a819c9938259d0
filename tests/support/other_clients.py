"""Calls a server as other people's libraries do. It runs in .venv-clients.

Its arguments are a function's name, the server's URL and its key. It prints that function's result as JSON.
"""

import json
import shutil
import sys

QUERY, TEXTS = "where is my card", ["my card is lost", "the fee was late", "café 日本"]
HOSTILE = '<img src=x onerror="document.title=1"> & </pre><script>document.title=2</script>'


def langchain(url, key):
    import pydantic
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    where = {"base_url": f"{url}/v1", "api_key": key}
    embeddings = OpenAIEmbeddings(model="embedder", check_embedding_ctx_length=False, **where)
    chat = ChatOpenAI(model="generator", max_tokens=5, temperature=0, **where)
    streamed = "".join(chunk.content for chunk in chat.stream(QUERY))

    class Verdict(pydantic.BaseModel):
        urgent: bool

    structured = ChatOpenAI(model="generator", max_tokens=30, **where).with_structured_output(Verdict).invoke(QUERY)
    found = {"embeddings": embeddings.embed_documents(TEXTS), "chats": [chat.invoke(QUERY).content, streamed]}
    return found | {"structured": type(structured.urgent).__name__}


def llama_index(url, key):
    from llama_index.core.schema import NodeWithScore, TextNode
    from llama_index.embeddings.text_embeddings_inference import TextEmbeddingsInference
    from llama_index.postprocessor.tei_rerank import TextEmbeddingInference

    embedder = TextEmbeddingsInference(model_name="embedder", base_url=url, auth_token=key)
    nodes = [NodeWithScore(node=TextNode(text=text)) for text in TEXTS]
    ranked = TextEmbeddingInference(base_url=url, top_n=3, auth_token=key).postprocess_nodes(nodes, query_str=QUERY)
    return {"embeddings": embedder.get_text_embedding_batch(TEXTS), "ranks": [[n.text, n.score] for n in ranked]}


def haystack(url, key):
    from haystack import Document
    from haystack.utils import Secret
    from haystack_integrations.components.embedders import huggingface_api as embedders
    from haystack_integrations.components.rankers.huggingface_api import HuggingFaceTEIRanker

    token, documents = Secret.from_token(key), [Document(content=text) for text in TEXTS]
    dense = embedders.HuggingFaceAPIDocumentEmbedder("text_embeddings_inference", {"url": url}, token)
    sparse = embedders.HuggingFaceTEISparseTextEmbedder(api_base_url=url, token=token).run(QUERY)["sparse_embedding"]
    ranked = HuggingFaceTEIRanker(url=url, token=token).run(QUERY, documents)["documents"]
    return {
        "embeddings": [each.embedding for each in dense.run(documents)["documents"]],
        "ranks": [[each.content, each.score] for each in ranked],
        "sparse": [{"index": i, "value": v} for i, v in zip(sparse.indices, sparse.values, strict=True)],
    }


def cohere(url, key):
    import cohere

    asked = {"model": "reranker", "query": QUERY, "documents": TEXTS}
    old = cohere.Client(key, base_url=url).rerank(**asked, return_documents=True).results
    new = cohere.ClientV2(key, base_url=url).rerank(**asked, top_n=3).results
    return {
        "ranks": [[TEXTS[each.index], each.relevance_score] for each in new],
        "old ranks": [[each.document.text, each.relevance_score] for each in old],
    }


def browser(url, key):
    """It leaves page.png in the current folder."""
    from playwright.sync_api import sync_playwright

    requests, complaints = [], []
    with sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = chromium.new_page(http_credentials={"username": "", "password": key})
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("console", lambda line: "Content Security" in line.text and complaints.append(line.text))
        page.goto(url)
        replies = {}
        for model, text in (
            ("generator", HOSTILE),
            ("classifier", json.dumps({HOSTILE[:40]: 1})),
            ("classifier", QUERY),
        ):
            page.select_option("#model", model)
            page.fill("#text", text)
            with page.expect_response(f"{url}/predictions/{model}"):
                page.click("button")
            replies[text] = page.wait_for_selector("#reply:not(:empty)").inner_text()
        page.check("#explain")
        page.fill("#text", f"😀 {HOSTILE}")
        page.click("button")
        explained = page.wait_for_selector("#words:not(:empty)").inner_text()
        page.screenshot(path="page.png", full_page=True)
        return {
            "replies": list(replies.values()),
            "explained": explained,
            "cards": page.locator("section").all_inner_texts(),
            "injected": page.locator("img").count() + (page.title() != "safeserve"),
            "elsewhere": [each for each in requests if not each.startswith(url)],
            "complaints": complaints,
        }


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
