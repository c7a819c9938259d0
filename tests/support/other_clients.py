"""Calls a server as other people's libraries do. It runs in .venv-clients.

Its arguments are a function's name, the server's URL and its key. It prints that function's result as JSON.
"""

import json
import sys

QUERY, TEXTS = "where is my card", ["my card is lost", "the fee was late", "café 日本"]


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
    new = cohere.ClientV2(key, base_url=url).rerank(**asked, top_n=3, max_tokens_per_doc=4096).results
    return {
        "ranks": [[TEXTS[each.index], each.relevance_score] for each in new],
        "old ranks": [[each.document.text, each.relevance_score] for each in old],
    }


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
