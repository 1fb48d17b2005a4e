"""Code that uses each function of the tracer's tables. The last statement of a case is its result.

a and b are floats (3, 4); p is in (0, 1); m is (4, 5); v is (4,); t is (2, 3, 4); s is a scalar;
im is (2, 4, 5, 6). These are parameters. i is integers (3, 4) in [0, 4), and k a mask; these are
data. c is a constant (3, 4).
"""

# ruff: noqa: E501, SIM905

_ANY_FLOAT = """
    abs absolute arctan atan arcsinh asinh ceil cos cosh deg2rad erf erfc exp exp2 expm1 fix
    floor frac neg negative rad2deg reciprocal relu round sgn sigmoid sign sin sinc sinh square
    tanh trunc
    """.split()
_FRACTION = """
    acos arccos asin arcsin atanh arctanh log log10 log1p log2 logit rsqrt sqrt tan
    """.split()
_TESTS = ["isfinite", "isinf", "isnan", "isneginf", "isposinf", "logical_not"]
_BINARY = """
    add sub subtract mul multiply div divide true_divide floor_divide fmod remainder atan2
    arctan2 hypot eq ne not_equal lt less le less_equal gt greater ge greater_equal
    """.split()
_BITWISE = ["bitwise_and", "bitwise_or", "bitwise_xor", "logical_and", "logical_or", "logical_xor"]
_REDUCTIONS = """
    sum mean nansum nanmean amax amin argmax argmin prod var std
    """.split()

CASES = [
    *[f"torch.{f}(3 * a), b.{f}(), (a + b).detach().{f}_()" for f in _ANY_FLOAT if f != "rad2deg"],
    *[f"torch.{f}(p), p.detach().clone().{f}_()" for f in _FRACTION],
    *[f"torch.{f}(a.detach() / (i - 1) * (i != 0) / (i != 0))" for f in _TESTS],
    *[f"torch.{f}(a, p).detach(), a.{f}(other=v.detach()).detach()" for f in _BINARY],
    *[f"torch.{f}(a, p)" for f in _BINARY if f != "floor_divide"],
    *[f"torch.{f}(k, a > 0), i.{f}(i.flip(0))" for f in _BITWISE],
    *[f"t.{f}(), t.{f}(1), torch.{f}(t, dim=-1, keepdim=True), t.{f}(axis=0)" for f in _REDUCTIONS],
    *"""
torch.rad2deg(a) / 50, torch.acosh(p + 1), torch.arccosh(p + 2), +a
torch.special.erf(a), torch.special.erfc(a), torch.special.expm1(a), torch.special.log1p(p)
torch.special.ndtr(a), torch.special.expit(a), torch.special.logit(p, 0.3), torch.special.xlogy(a, p)
torch.special.softmax(a, 0), torch.special.log_softmax(a, 1), torch.special.logsumexp(a, 1)
a + 1, 1 + a, a - 2, 2 - a, 3 * a, a / 2, 2 / p, a**2, 2**a, p**b, p**-0.5, -a, abs(a), a % 0.7
(a // 0.3).detach(), (2 // p).detach(), (2 % p).detach(), i // 2, i % 3, i / 2, i**2, i * 0.5, -i
k & (a > 0), k | (a > 0), k ^ (a > 0), ~k, True & k, False | k, True ^ k, torch.bitwise_not(i), a == b
a * c, c * a, c @ m, c - s, a + torch.tensor(2.0), torch.tensor(2.0) - a, a * np.float32(2), k * a
a.__rmatmul__(m.T[:, :3]), torch.rsub(a, b, alpha=2), torch.add(a, b, alpha=3), a.sub(b, alpha=0.5)
(i - 2).div(2, rounding_mode="trunc"), (i - 2).div(2, rounding_mode="floor"), (i - 2).fmod(2)
torch.div(a, p, rounding_mode="trunc"), torch.round(a, decimals=1), torch.pow(p, exponent=1.5)
a.clamp(-0.5, 0.5), a.clamp(min=0), a.clip(max=b), a.clamp_min(0.1), a.clamp_max(0.1), i.clamp(1, 2)
torch.maximum(a, b), torch.minimum(a, b), torch.max(a, b), torch.min(a, torch.tensor(0.0))
torch.logaddexp(a, b), torch.xlogy(a, p), torch.lerp(a, b, 0.3), a.lerp(b, p)
torch.addcmul(a, b, p, value=2), torch.addcdiv(a, b, p + 1, value=0.5)
torch.nan_to_num(a.detach() / (i - 1), posinf=3.0, neginf=-2.0), torch.isclose(a, a + i * 1e-3)
torch.isin(i, torch.tensor([1, 3])), torch.isin(i, i[0], invert=True)
torch.where(k, a, b), torch.where(a > 0, a, 0.0), a.where(k, b), torch.where(c > 0, 1.0, a)
a.masked_fill(k, -2.0), i.masked_fill(k, 7), a.masked_fill(c > 0, s), a.clone().masked_fill_(k, 1)
a.clone().fill_(2), a.clone().zero_(), a.clone().copy_(v), torch.empty(3, 4).copy_(a)
F.relu(a), F.relu6(5 * a), F.elu(a, 0.5), F.celu(a, 0.5), F.selu(a), F.gelu(a), F.silu(a), F.mish(a)
F.gelu(a, approximate="tanh"), F.leaky_relu(a, 0.2), F.hardtanh(a), F.hardswish(3 * a), F.glu(a)
F.hardsigmoid(3 * a), F.logsigmoid(a), F.softplus(a, 2, 1), F.softsign(a), F.tanhshrink(a)
F.softshrink(a, 0.3), F.hardshrink(a), F.threshold(a, 0.1, -1), F.prelu(a, v), F.rrelu(a), F.softmin(a, 1)
F.relu(a + 0, inplace=True), F.leaky_relu_(a + 0), F.elu(a + 0, inplace=True), F.silu(a + 0, True)
F.softmax(t, 1), t.softmax(dim=-1), F.log_softmax(t, 0), torch.softmax(i, 1, dtype=torch.float32)
F.normalize(a), F.normalize(t, p=1, dim=(0, 2)), F.cosine_similarity(a, b), F.cosine_similarity(t, v, -1)
(3 * a).long(), (3 * a).int(), i.float(), i.bool(), a.double(), k.byte(), a.cpu(), a.to("cpu"), i.to(a)
a.to(torch.int64), a.to(device=a.device, dtype=torch.float32), i.type_as(a), c.type_as(i), c.to(a)
i.type(torch.FloatTensor), k.type(torch.long), a.type(a.type()), torch.as_tensor(i, dtype=torch.float)
torch.tensor([a[0, 0], b[1, 1]]), a.new_tensor([1, 2]), a.new_tensor(b), copy.deepcopy(a.detach())
a.new_zeros(2, 3), a.new_ones((2,)), a.new_full((2,), 3), a.new_empty(2).fill_(1), a.new(2, 3).zero_()
torch.zeros_like(a), torch.ones_like(i), torch.full_like(a, 2), torch.empty_like(a).fill_(s)
torch.full((2, 3), a[0, 0].detach()), torch.arange(a.size(1), device=a.device) * a, torch.eye(4) @ m
a * (a.is_cpu + a.is_meta + a.get_device() + a.requires_grad + len(a) + a.numel() + len(f"{a}") * 0)
y = a * 2; y.retain_grad(); repr(y); y
t.sum((0, 2)), t.mean([1, 2], keepdims=True), k.sum(), i.sum(1, dtype=torch.float32), s.sum(0)
k.all(), k.any(1), torch.all(k, dim=0, keepdim=True), i.count_nonzero(1), t.logsumexp((0, 1))
t.var(1, unbiased=False), t.std(False), t.var((0, 1), correction=2), torch.var_mean(t, 1), torch.std_mean(t)
t.max(), t.min(), t.max(1), t.min(dim=-1, keepdim=True), t.max(0).values, (a.detach() * 0 + v.floor()).max(0)
t.cumsum(1), i.cumsum(0), t.cumprod(2), t.logcumsumexp(1), t.diff(), t.diff(2, 1, prepend=t), m.trace()
t.norm(), t.norm(dim=1), t.norm(1, (0, 2), True), torch.norm(a, "fro"), t.norm(float("inf"), 1), t.norm(3)
torch.linalg.norm(a), torch.linalg.norm(a, 1), torch.linalg.vector_norm(t, dim=1), torch.linalg.matrix_norm(t)
torch.dist(a, b), torch.cdist(a, m.T), torch.cdist(t, t + 1, p=1), F.pdist(a), F.pairwise_distance(a, b)
torch.norm_except_dim(t, 2, 1), torch._weight_norm(t, a[:2, :1, None], 0)
t.sort(), t.sort(1, descending=True), torch.sort(i, dim=1, stable=True, descending=True), t.argsort(0)
t.topk(2), t.topk(2, 1, largest=False).indices, t.kthvalue(2), t.median(), t.median(1, keepdim=True)
torch.bucketize(a.detach(), torch.tensor([-1.0, 0.0, 1.0])), torch.bucketize(i, torch.tensor([1, 2]), right=True)
a @ m, t @ m, a @ v, v @ m, t @ t.mT, a.mm(m), torch.bmm(t, t.mT), a.mv(v), v.dot(v), torch.vdot(v, v)
torch.linalg.matmul(a, m), torch.inner(a, b), torch.outer(v, v), v.ger(a[0]), torch.linalg.vecdot(a, b)
torch.addmm(m[0], a, m, beta=2, alpha=3), torch.addmv(a[:, 0], a, v), torch.baddbmm(s, t, t.mT, beta=0)
torch.sparse.mm(c.relu().to_sparse(), m), torch.spmm(c.relu().to_sparse(), m)
torch.einsum("bij,jk->bik", t, m), torch.einsum("...j,...j", [a, b]), torch.tensordot(t, a, 2)
torch.cross(a, b, dim=0), torch.linalg.cross(a.T, b.T), F.linear(t, m.T, m[0]), F.linear(a, v)
F.bilinear(a, b[:, :3], t.mT, v[:2])
F.scaled_dot_product_attention(im, im.sin(), im.cos()), F.scaled_dot_product_attention(a, b, p, scale=2.0)
F.scaled_dot_product_attention(t, t.sin(), t, is_causal=True), F.scaled_dot_product_attention(t, t, t, a[:, :3])
F.scaled_dot_product_attention(t, t.sin(), t, attn_mask=k[:, :3] & (i[:, :1] > 0))
F.scaled_dot_product_attention(im, im[:, :2], im[:, 2:], enable_gqa=True)
F.scaled_dot_product_attention(im, im[:, :1], im[:1, 1:2])
torch.cat([a, b]), torch.cat((a, c, i), dim=1), torch.concat([torch.empty(0), a], -1), torch.concatenate([a, b], axis=1)
torch.stack([a, b], 1), torch.stack([s, torch.tensor(1.0)]), torch.hstack([a, b]), torch.hstack([v, s])
torch.vstack([v, a]), torch.row_stack([v, v]), torch.column_stack([v, m])
a.repeat(2, 1, 3), a.repeat((1, 2)), torch.tile(a, (2,)), a.repeat_interleave(2, dim=1), a.repeat_interleave(2)
a.repeat_interleave(torch.tensor([1, 0, 2]), 0), t.flip(0, 2), torch.flip(t, dims=[1]), a.fliplr(), a.flipud()
t.roll(1), t.roll((1, -2), (0, 2)), t.rot90(3, (1, 2)), a.tril(), t.triu(diagonal=1), reversed(a)
v.diag(), v.diag(-1), a.diag(1), a.diag_embed(1), a.clone().fill_diagonal_(5), a.index_fill(1, i[0], 2.0)
F.pad(t, (1, 2)), F.pad(t, (1, -1, 0, 2), value=3.0), F.pad(im, (2, 1, 1, 3), "reflect"), F.pad(i, (1, 0))
F.pad(t, (2, -1), "replicate"), F.pad(im, (1, 2, 3, 0), mode="circular")
F.pixel_shuffle(im, 2), F.pixel_unshuffle(im[:, :, 1:], 2), F.channel_shuffle(im, 2)
t.view(6, 4), t.reshape(-1), t.flatten(1), torch.flatten(t), t.ravel(), a.view_as(b), a.reshape_as(m[:, :3])
t.mT.reshape(2, -1), t.mT.contiguous().view(-1), t.permute(2, 0, 1).flatten(1), t[:, 1].reshape(4, 2)
a.T, a.H, a.t(), t.transpose(0, 2), t.swapaxes(0, 1), t.swapdims(1, 2), t.movedim(0, 2), t.moveaxis(2, 0)
a.unsqueeze(1), a[None].squeeze(), t[:1].squeeze(0), t.unflatten(2, (2, 2)), v.expand(3, -1), v.expand_as(a)
v.broadcast_to(2, 4), torch.broadcast_tensors(v, t), torch.atleast_1d(s), torch.atleast_2d(v, s), torch.atleast_3d(a)
t.chunk(2, -1), t.split(2, 1), t.split([1, 3], dim=2), t.tensor_split(3, 2), a.hsplit(2), m.vsplit(2), t.unbind(1)
t.split_with_sizes([1, 1]), t.narrow(2, 1, 2), t.select(1, -1), t.diagonal(1, 1, 2), t.unfold(2, 2, 1), list(a)
t.as_strided((2, 3), (5, 2), 1), torch.meshgrid(v, a[:, 0], indexing="ij"), torch.meshgrid(v, c[0], indexing="xy")
a.detach() * b, a.data * b, Variable(a.data) * b, torch.Tensor(a) * b
y = a * 2; y.unsqueeze_(0); y.transpose_(1, 2); y.squeeze_(0); y.t_(); z = b * 2; z.detach_(); y * z
t[0], t[-1, 1], t[:, 1:], t[..., ::2], t[None, :, None], t[1, :, 3], t[:, :0], t[:, torch.tensor(1)], t[..., 1::3]
a[[0, 2]], a[:, [1, 1, -1]], a[torch.arange(3), i[:, 0]], v[i], m[i, 1:], c[:, i], t[0, :, i[0]], a[np.array([1, 0])]
t[..., i[0]], im[:, i[0], :, i[1]], im[[0, 1], ..., [2, 3]], a[c > 0], t[:, c[:, 0] > 0], v[i[0, 0]], a[range(3), i[:, 1]]
a.gather(1, i), a.gather(-1, i[:2, :3]), torch.gather(m, dim=0, index=i), a.take(i), a.take_along_dim(i, 1)
a.index_select(1, i[0]), torch.index_select(t, 0, torch.tensor([1, 1])), F.one_hot(i, 5), F.embedding(i, m, 1)
a.scatter(1, i, 2.0), a.scatter(1, b.argsort(1)[:, :2], p[:, :2]), a.scatter(1, i[:2, :3], b).detach(), a.scatter_add(1, i, b)
torch.zeros(3, 4).scatter_(1, i[:, :1], value=1), torch.zeros(4, 4, dtype=torch.long).scatter_add_(0, i, i)
a.scatter_reduce(1, i, b, "sum"), a.scatter_reduce(1, i, b, "mean", include_self=False)
a.index_add(1, i[0], b, alpha=2), m.index_copy(0, torch.tensor([2, 0]), m[:2] * 2)
a.clone().index_put_((i[0] % 3, i[1]), v, accumulate=True)
y = a.clone(); y += b; y -= 1; y *= 2; y /= 3; y **= 2; y %= 5; y
y = k.clone(); y &= a > 0; y |= b > 1; y ^= k; z = i + 1; z //= 2; y, z
y = a.clone(); y[0] = v; y[:, 1] = 2; y[1:, ::2] = b[1:, 1::2]; y[-1, -1] = s; y
y = torch.zeros(3, 4); row = y[1]; y[:, 0] = a[:, 1]; y[1] += v; y, row
y = torch.zeros(3, 4, dtype=torch.long); y[1] = i[0]; y[:, 2] = 3 * a[:, 0].detach(); z = k.clone(); z[0] = True; y, z
y = a.clone(); z = y.view(-1)[2:7]; z.mul_(3); y.T[1].add_(1); y.diagonal().zero_(); y, z
y = t.clone(); y.permute(2, 0, 1).copy_(t.view(4, 2, 3)); y.chunk(2, 2)[0].numel(); y[..., :2].relu_(); y
y = a.clone(); z = y.T.reshape(-1); z += 1; w = y.reshape(-1); w += 2; x = y.T.contiguous(); x += 4; y, z, w, x
y = a.clone(); z = F.dropout(y, 0.5, False); z += 1; w = y.float(); w *= 2; x = y.to(copy=True); x += 1; y, x
y = a.clone(); y[k] = 0; z = t.clone(); z[:, k] = s; w = t.clone(); w[..., k[0]] = 1; x = a.clone(); x[k[:, 0]] = v; y, z, w, x
y = a.clone(); y[c > 0] = b[c > 0]; y[[0, 2]] = v; y[torch.arange(3), i[:, 0]] = b[:, 0]; y[:, [1]] += 1; y
y = a * 2; y.data.clamp_(-1, 1); z = b * 2; z.data = z.data.sign(); y * b, z * a
y = torch.empty(3, 4); torch.mul(a.detach(), 2, out=y); y
y = torch.no_grad()(lambda: (a * 2, b[0] + 0))(); y[0] * a, y[1] * v
x = b.detach().requires_grad_(); (g,) = torch.autograd.grad((a * x).sin().sum(), x, create_graph=True); g
x = b.detach(); x.requires_grad = True; torch.autograd.grad(x**3 * a, [x], torch.ones(3, 4))
d = torch.distributions.Normal(a, p, validate_args=True); d.log_prob(b), d.entropy(), torch.distributions.kl_divergence(d, torch.distributions.Normal(0.0, 1.0))
F.conv2d(im, im[:, :, :2, :2], stride=(2, 1), padding=[1]), F.conv1d(t[0], t[:, :, :2]), torch.max_pool2d(im, 2)
torch.max_pool1d(t, 2, 1), torch.max_pool3d(im, 2), F.avg_pool2d(im, im.shape[2:]), F.max_pool2d(im, im.size()[2:])
F.batch_norm(im, None, None, training=True), F.batch_norm(im, c[0], c[1].abs(), v), F.layer_norm(t, [4])
F.interpolate(im, scale_factor=1.7), F.interpolate(im, (3, 11), mode="nearest-exact"), F.interpolate(im, 3, mode="area")
F.interpolate(im, scale_factor=(1.3, 0.6), mode="bilinear"), F.interpolate(im, (1, 9), mode="bilinear", align_corners=True)
F.interpolate(im, scale_factor=1.7, mode="bicubic"), F.interpolate(im, (7, 4), mode="bicubic", align_corners=True)
F.interpolate(t, scale_factor=1.6, mode="linear", recompute_scale_factor=True)
F.interpolate(im, scale_factor=1.1, mode="bilinear"), F.interpolate(im, scale_factor=0.5)
F.margin_ranking_loss(a, b, c.sign(), 0.2), F.cosine_embedding_loss(a, b, c[:, 0].sign(), -0.5, reduction="none")
F.triplet_margin_loss(a, b, p, swap=True), F.gaussian_nll_loss(a, b, p, full=True, eps=0.3), F.mse_loss(a, b, weight=c.abs())
F.kl_div(a, p, reduction="batchmean"), F.binary_cross_entropy(p, b.sigmoid()), F.cross_entropy(a, b.softmax(1))
F.cross_entropy(v, i[0, 0]), F.l1_loss(a, b, weight=c.abs()), F.huber_loss(a, b, weight=c.abs()), F.mse_loss(a, b, size_average=False)
nn.CTCLoss()(im.view(8, 3, 10).log_softmax(2), i[:, :3] + 1, 8 - i[:, 0], i[:, 1]), F.ctc_loss(m, i[0, :2], (4,), (2,), 4, "sum")
F.ctc_loss(im.view(4, 3, 20), torch.tensor([1, 1, 1, 2, 3, 3]), [4, 3, 4], [3, 1, 2], reduction="none", zero_infinity=True)
F.grid_sample(im, F.affine_grid(t[:, :2, :3], (2, 4, 3, 4))), F.grid_sample(im, t.view(2, 3, 2, 2), "nearest")
F.grid_sample(im, F.affine_grid(t[:, :2, :3], (2, 4, 3, 4), True), padding_mode="border", align_corners=True)
F.grid_sample(im[:, None], F.affine_grid(t / 2, (2, 1, 2, 3, 2))), t.cummax(2), i.cummin(1), a.masked_scatter(k, m)
nn.MarginRankingLoss()(a, b, c.sign()), nn.CosineEmbeddingLoss()(a, b, c[:, 0].sign()), nn.GaussianNLLLoss()(a, b, p[:, 0])
nn.TripletMarginLoss(p=1)(a, b, p), nn.TripletMarginWithDistanceLoss(swap=True)(a, b, p)
""".strip().splitlines(),
]

# Each gives 4,000 draws: the code, their mean and their variance.
RANDOM_CASES = [
    ("torch.rand(40, 100)", 0.5, 1 / 12),
    ("torch.rand(size=(4000,), device=z.device)", 0.5, 1 / 12),
    ("torch.rand_like(z)", 0.5, 1 / 12),
    ("torch.empty(4000).uniform_(-1, 3)", 1, 16 / 12),
    ("torch.randn((4000,))", 0, 1),
    ("torch.randn_like(z)", 0, 1),
    ("z.new(4000).normal_(2, 3)", 2, 9),
    ("torch.normal(z + 1, 2.0)", 1, 4),
    ("torch.normal(1.0, 2.0, size=(4000,))", 1, 4),
    ("torch.distributions.Normal(z + 1, 2).rsample()", 1, 4),
    ("torch.empty(4000).exponential_(2)", 0.5, 0.25),
    ("torch.randint(4, (4000,))", 1.5, 1.25),
    ("torch.randint(2, 6, size=(4000,))", 3.5, 1.25),
    ("torch.randint_like(z, 4)", 1.5, 1.25),
    ("torch.empty(4000).random_(1, 5)", 2.5, 1.25),
    ("torch.randperm(4000) % 4", 1.5, 1.25),
    ("torch.bernoulli(z + 0.2)", 0.2, 0.16),
    ("z.new_empty(4000).bernoulli_(0.8)", 0.8, 0.16),
    ("torch.empty(4000).bernoulli_()", 0.5, 0.25),
    ("torch.multinomial(torch.tensor([1.0, 0.0, 3.0]), 4000, True)", 1.5, 0.75),
    ("torch.multinomial(z[:, None] + torch.tensor([1.0, 0.0, 3.0]), 2)[:, 0]", 1.5, 0.75),
    (
        "F.gumbel_softmax(z[:, None] + torch.tensor([1.0, 3.0]).log(), hard=True)[:, 1]",
        0.75,
        0.1875,
    ),
    ("F.dropout(torch.ones(4000), 0.2)", 1, 0.25),
    ("nn.Dropout(0.5, inplace=True)(z + 1)", 1, 1),
    ("nn.Dropout1d(0.5)((z + 1).view(40, 100, 1))", 1, 1),
    ("nn.Dropout2d(0.2)((z + 1).view(40, 100, 1, 1))", 1, 0.25),
    ("nn.Dropout3d(0.2)((z + 1).view(40, 100, 1, 1, 1))", 1, 0.25),
    ("nn.AlphaDropout(0.3)(torch.randn(4000))", 0, 1),
    ("nn.FeatureAlphaDropout(0.3)(torch.randn(40, 100, 1))", 0, 1),
    ("nn.RReLU(0.2, 0.8)(z - 1)", -0.5, 0.03),
    (
        "F.scaled_dot_product_attention(z[:, None], z[:1, None], z[:1, None] + 1, dropout_p=0.5)",
        1,
        1,
    ),
]
